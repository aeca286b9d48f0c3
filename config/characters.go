package config

import (
	"fmt"
	"regexp"
	"strings"
	"unicode"
	"unicode/utf8"

	textunicode "golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
	"golang.org/x/text/unicode/runenames"
)

var (
	// literalTextPattern matches the quoted values and the comment of a line, in which any character is deliberate.
	literalTextPattern = regexp.MustCompile(`(^|[ \t,\[])('([^']|'')*'|"([^"\\]|\\.)*"|#.*)`)
	// lookalikePatterns capture punctuation where YAML's syntax needs its ASCII form: a dash or colon in or after a
	// setting's name, a list's dash, and a quotation mark that opens a value.
	lookalikePatterns = []*regexp.Regexp{
		regexp.MustCompile(`^[ \t\w-]*([^\P{Pd}-]|[−：﹕꞉∶•])`),
		regexp.MustCompile(`(?:^[ \t]*(?:[\w-]+:|-)?|: +\[(?:.*,)?)[ \t]*([\p{Pi}\p{Pf}„‚´＂＇])`),
	}
	tabIndentPattern = regexp.MustCompile(`^ *\t`)
)

// checkCharacters returns an error for the first character in content, a YAML file at path, that is invisible or only
// resembles YAML's syntax. Word processors and web pages substitute them, and the parser would either take them as part
// of a value or fail without naming them. If isMalformed is true, the parser has failed, so a tab in an indentation, a
// code fence and text that is not UTF-8 are reported too.
func checkCharacters(path string, content []byte, isMalformed bool) error {
	text, _, err := transform.Bytes(textunicode.BOMOverride(transform.Nop), content)
	if err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	for index, line := range strings.Split(strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(string(text)), "\n") {
		problem := describeCharacterProblem(literalTextPattern.ReplaceAllString(line, "$1"))
		switch {
		case isMalformed && strings.ContainsRune(line, utf8.RuneError):
			problem = "is not valid UTF-8; save the file as UTF-8"
		case isMalformed && strings.HasPrefix(line, "```"):
			problem = "is a Markdown code fence; delete it"
		case isMalformed && problem == "" && tabIndentPattern.MatchString(line):
			problem = "is indented with a tab; YAML needs spaces"
		}
		if problem != "" {
			return fmt.Errorf("%s:%d: the line %s", path, index+1, problem)
		}
	}
	return nil
}

// describeCharacterProblem describes a misplaced character in line, which has no quoted value or comment, or returns "".
func describeCharacterProblem(line string) string {
	const remedy = "; put straight quotes around a value that needs this character"
	for _, character := range line {
		switch {
		case character == ' ' || character == '\t':
		case unicode.IsSpace(character):
			return "has " + formatCharacter(character) + ", which YAML does not read as a space; replace it with one" + remedy
		case unicode.In(character, unicode.Cc, unicode.Cf, unicode.Other_Default_Ignorable_Code_Point):
			return "has " + formatCharacter(character) + ", which is invisible; delete it" + remedy
		}
	}
	for _, pattern := range lookalikePatterns {
		if match := pattern.FindStringSubmatch(line); match != nil {
			character, _ := utf8.DecodeRuneInString(match[1])
			return "has " + formatCharacter(character) + `, where YAML needs an ASCII dash, colon or quote (- : ' ")` + remedy
		}
	}
	return ""
}

// formatCharacter returns the code point and the name of character, as in "U+00A0 (no-break space)".
func formatCharacter(character rune) string {
	return fmt.Sprintf("%U (%s)", character, strings.ToLower(strings.Trim(runenames.Name(character), "<>")))
}
