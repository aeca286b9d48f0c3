package secrets

import (
	"errors"
	"strings"

	"github.com/slotwise/slotwise/config"
)

// Password returns a getter of the password in the file at path, or of fixed if path is empty. With neither it returns
// nil.
func (w *Watcher) Password(fixed config.Secret, path string) (func() string, error) {
	switch {
	case path != "":
		return watchFiles(w, parsePassword, path)
	case fixed != "":
		return func() string { return string(fixed) }, nil
	}
	return nil, nil
}

func parsePassword(contents [][]byte) (string, error) {
	password, otherLines, _ := strings.Cut(strings.ReplaceAll(string(contents[0]), "\r", "\n"), "\n")
	switch {
	case strings.TrimSpace(password+otherLines) == "":
		return "", errors.New("the password file is empty")
	case strings.TrimSpace(otherLines) != "":
		return "", errors.New("the password file has more than one line")
	}
	return password, nil
}
