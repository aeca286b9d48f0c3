package lua

// Command is a command that a run may execute. It is valid during the call of VisitCommand.
type Command struct {
	// Arguments start with the command's name, and Precisions has an element for each.
	Arguments  [][]byte
	Precisions []Precision
	// IsOpen: any number of unknown arguments follow.
	IsOpen     bool
	Likelihood Likelihood
}

// Precision is a bit set of the ways in which an argument may differ from its text. It is 0 if the text is exact.
type Precision uint8

// The ways in which an argument may differ from its text.
const (
	// Guessed: the text is one of several that are possible.
	Guessed = Precision(isGuess)
	// Partial: the text has an UnknownText byte for each substring that is computed at run time.
	Partial = Precision(isPartial)
)

// Likelihood says which real runs execute a command, provided that no earlier command fails.
type Likelihood uint8

// The likelihoods, in ascending order.
const (
	// Conditional: the command is in a branch or loop whose condition is unknown.
	Conditional Likelihood = iota + 1
	// UnlessEnded: every run executes it that has not ended earlier.
	UnlessEnded
	Certain
)

// Validity is the result of CommandVisitor.VisitCommand.
type Validity uint8

// The results of VisitCommand.
const (
	Valid Validity = iota
	// MaybeInvalid: a server may reject the command for its name or its number of arguments, which ends the script.
	MaybeInvalid
	// Final: the visitor needs no more commands.
	Final
)

// CommandVisitor receives the commands of a run, in order.
type CommandVisitor interface {
	VisitCommand(command *Command) Validity
}

// unknownArgument is the text of an argument of which nothing is known.
var unknownArgument = []byte{UnknownText}

// visitCommand passes the command with arguments to the visitor.
func (in *Interpreter) visitCommand(arguments valueList) {
	command := &in.command
	*command = Command{
		Arguments: command.Arguments[:0], Precisions: command.Precisions[:0], IsOpen: arguments.isOpen(), Likelihood: Certain,
	}
	if command.IsOpen {
		arguments = arguments[:len(arguments)-1]
	}
	if in.uncertainDepth > 0 {
		command.Likelihood = Conditional
	} else if in.mayHaveEnded {
		command.Likelihood = UnlessEnded
	}
	validity := Valid
	for _, v := range arguments {
		if _, isInteger := v.getInteger(); isInteger {
			v = in.concatenateValues(v)
		} else if v.kind == numberValue {
			v = runValue{} // each server formats it differently
		}
		text, precision := unknownArgument, Partial
		if v.kind == stringValue {
			text, precision = in.borrowText(v), Precision(v.flags&^isSample)
		} else if v.isExact() {
			validity = MaybeInvalid
		}
		command.Arguments, command.Precisions = append(command.Arguments, text), append(command.Precisions, precision)
	}
	if validity == Valid {
		validity = in.visitor.VisitCommand(command)
	}
	clear(command.Arguments)
	if validity == MaybeInvalid {
		in.markDivergence()
	}
	if validity == Final {
		in.stopRun()
	}
}
