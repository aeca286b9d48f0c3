// Package gate names the causes for which a cutover or rollback is refused, and reports them. An operator who accepts a cause
// overrides it with --allow.
//
// It depends on no other package of the migration, so that each of them can declare causes.
package gate

import (
	"context"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
)

// Cause is a kind of problem. Its name is a public value of --allow.
type Cause struct {
	Name string
	// Description says what follows if the switch proceeds, and Remedy what removes the cause. Both are full sentences.
	Description, Remedy string
}

// causes is written only while packages are initialized.
var causes = map[string]*Cause{}

// RegisterCause returns a new cause that --allow accepts. Only the initializer of a package-level variable may call it.
func RegisterCause(name, description, remedy string) *Cause {
	if causes[name] != nil {
		panic("gate: cause " + name + " is registered twice")
	}
	causes[name] = &Cause{name, description, remedy}
	return causes[name]
}

// ValidateCauseNames fails if one of names, the values of --allow, is not the name of a cause.
func ValidateCauseNames(names []string) error {
	for _, name := range names {
		if causes[name] == nil {
			return fmt.Errorf("%q is not a cause; the causes are %s", name, strings.Join(slices.Sorted(maps.Keys(causes)), ", "))
		}
	}
	return nil
}

// Finding is one instance of a cause.
type Finding struct {
	Cause *Cause
	// Detail names the affected user, client, key or node.
	Detail string
	// Remedy, if set, is more specific than that of Cause, and replaces it.
	Remedy string
}

// NewFinding returns an instance of c whose Detail is formatted as by fmt.Sprintf.
func (c *Cause) NewFinding(format string, args ...any) Finding {
	return Finding{Cause: c, Detail: fmt.Sprintf(format, args...)}
}

// Check looks for causes. It returns an error only for a failure that --allow must not override, such as a lost connection.
type Check func(context.Context) ([]Finding, error)

// RunChecks returns the findings of all checks, or the first error.
func RunChecks(ctx context.Context, checks ...Check) (findings []Finding, err error) {
	for _, check := range checks {
		found, err := check(ctx)
		if err != nil {
			return nil, err
		}
		findings = append(findings, found...)
	}
	return findings, nil
}

// Gate applies the values of --allow to the findings of one run. It is not safe for concurrent use.
type Gate struct {
	AllowedCauses []string
	Out           io.Writer

	printedMessages map[string]bool
}

// IsAllowed reports whether the operator has accepted cause.
func (g *Gate) IsAllowed(cause *Cause) bool { return slices.Contains(g.AllowedCauses, cause.Name) }

// Enforce returns a *RefusalError with all findings whose cause is not allowed, or nil if there are none. It prints the others.
func (g *Gate) Enforce(findings ...Finding) error {
	var refused []Finding
	for _, group := range groupByCause(findings) {
		if cause := group[0].Cause; g.IsAllowed(cause) {
			g.printOnce(cause.Name, fmt.Sprintf("Allowed by --allow %s:\n%s", cause.Name, formatDetails(group)))
		} else {
			refused = append(refused, group...)
		}
	}
	if refused == nil {
		return nil
	}
	return &RefusalError{refused}
}

// Warn prints the findings for which Enforce would fail.
func (g *Gate) Warn(findings ...Finding) {
	if err := g.Enforce(findings...); err != nil {
		fmt.Fprintf(g.Out, "Warning: a cutover would be %v\n", err)
	}
}

// PrintNote prints a limit of the checks, unless it has been printed before.
func (g *Gate) PrintNote(note string) { g.printOnce(note, "Note: "+note+"\n") }

func (g *Gate) printOnce(key, message string) {
	if g.printedMessages == nil {
		g.printedMessages = map[string]bool{}
	}
	if !g.printedMessages[key] {
		g.printedMessages[key] = true
		fmt.Fprint(g.Out, message)
	}
}
