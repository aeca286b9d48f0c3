package lint

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"

	"github.com/slotwise/slotwise/internal/scripts"
	"github.com/slotwise/slotwise/internal/scripts/lua"
)

// Source is a script or library, and the name under which findings refer to it.
type Source struct {
	Name string
	Code []byte
	// SHAs are those by which clients may call a file, which depend on how they decode it.
	SHAs []string
	// IsExplicit is true for a file that was named itself, and false for one that was found in a directory.
	IsExplicit bool

	readError error
}

// ReadSources reads the files in paths, and the .lua files under the directories in paths. A missing path or a directory
// without such files is an error, so that a wrong path does not pass the check. Source.Check reports an unreadable file.
func ReadSources(paths []string) ([]Source, error) {
	var sources []Source
	indexByPath := map[string]int{}
	for _, path := range paths {
		files, err := scripts.ListSourcePaths(path)
		if err != nil {
			return nil, err
		}
		if len(files) == 0 {
			return nil, fmt.Errorf("there is no .lua file in %s", path)
		}
		for _, file := range files {
			index, isDuplicate := indexByPath[filepath.Clean(file.Path)]
			if !isDuplicate {
				index, indexByPath[filepath.Clean(file.Path)] = len(sources), len(sources)
				sources = append(sources, readSource(file))
			}
			sources[index].IsExplicit = sources[index].IsExplicit || file.Path == path
		}
	}
	return sources, nil
}

func readSource(file scripts.SourcePath) Source {
	source := Source{Name: file.Path, readError: file.Err}
	if file.Err == nil {
		source.Code, source.SHAs, source.readError = scripts.ReadSource(file.Path)
	}
	if pathError, ok := errors.AsType[*fs.PathError](source.readError); ok {
		source.readError = pathError.Err // the finding already has the path
	}
	return source
}

func (s Source) analyzeCode() (*lua.Chunk, error) {
	if err := cmp.Or(s.readError, scripts.ValidateShebang(s.Code)); err != nil {
		return nil, err
	}
	return lua.Analyze(s.Code)
}

// IsValid reports whether s is readable and valid Lua. It analyses nothing.
func (s Source) IsValid() bool {
	return cmp.Or(s.readError, scripts.ValidateShebang(s.Code), lua.CheckSyntax(s.Code)) == nil
}
