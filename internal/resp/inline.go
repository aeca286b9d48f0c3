package resp

import (
	"bytes"
	"encoding/hex"
	"strings"
)

const (
	errUnbalancedQuotes ProtocolError = "unbalanced quotes in request"

	whitespace = " \t\n\v\f\r"
)

// parseInline reads a command typed as one line of words.
func (p *RequestParser) parseInline(data []byte, request *Request) (int, error) {
	end, status := p.findTerminator(data, 0, '\n')
	switch status {
	case lineIncomplete:
		return 0, nil
	case lineTooLong:
		return 0, ProtocolError("too big inline request")
	}
	words, err := SplitWords(data[:end])
	if err != nil {
		return 0, err
	}
	request.Set(words)
	return end + 1, nil
}

// SplitWords returns the unquoted words of line, which has no line feed, as servers split an inline command.
func SplitWords(line []byte) (words [][]byte, err error) {
	for line = bytes.TrimLeft(line, whitespace); len(line) > 0; line = bytes.TrimLeft(line, whitespace) {
		word, rest, err := cutWord(line)
		if err != nil {
			return nil, err
		}
		words, line = append(words, word), rest
	}
	return words, nil
}

// cutWord splits line after its first word, which it unquotes. A quoted part may start anywhere in a word, and ends it.
func cutWord(line []byte) (word, rest []byte, err error) {
	end := bytes.IndexAny(line, " \t\r\"'")
	if end < 0 {
		return line, nil, nil
	}
	quote := line[end]
	if quote != '"' && quote != '\'' {
		return line[:end], line[end:], nil
	}
	word = bytes.Clone(line[:end])
	for rest = line[end+1:]; len(rest) > 0; {
		if rest[0] == quote {
			if len(rest) > 1 && strings.IndexByte(whitespace, rest[1]) < 0 {
				break
			}
			return word, rest[1:], nil
		}
		char, size := decodeCharacter(rest, quote)
		word, rest = append(word, char), rest[size:]
	}
	return nil, nil, errUnbalancedQuotes
}

// decodeCharacter decodes the first character of text in a string delimited by quote, and returns its encoded size.
func decodeCharacter(text []byte, quote byte) (char byte, size int) {
	if text[0] != '\\' || len(text) < 2 || quote == '\'' && text[1] != '\'' {
		return text[0], 1
	}
	if text[1] == 'x' && len(text) >= 4 {
		var decoded [1]byte
		if _, err := hex.Decode(decoded[:], text[2:4]); err == nil {
			return decoded[0], 4
		}
	}
	if index := strings.IndexByte("nrtba", text[1]); index >= 0 {
		return "\n\r\t\b\a"[index], 2
	}
	return text[1], 2
}

// IsHTTPRequestLine reports whether the words of an inline command are the first line of an HTTP
// request, whatever its method: COPY is a command too, and HTTP/1.0 needs no Host header.
func IsHTTPRequestLine(words [][]byte) bool {
	return len(words) == 3 && bytes.HasPrefix(words[2], []byte("HTTP/")) && bytes.ContainsAny(words[1], "/*:")
}

// IsHTTPWord reports whether a command name comes from an HTTP request, whose body must not be read as commands.
func IsHTTPWord(name []byte) bool {
	return IsKeyword(name, "post") || IsKeyword(name, "host:") || IsKeyword(name, "put") || IsKeyword(name, "patch")
}
