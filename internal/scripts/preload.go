package scripts

import (
	"errors"
	"fmt"
	"os"

	"github.com/slotwise/slotwise/internal/scripts/lua"
)

// Preload reads every .lua file under directory. It registers the scripts, which are never evicted, and returns the
// files that begin with "#!lua name=" as libraries, as PrepareLibrary stores them. A script is also indexed by the
// SHA of its unnormalized file, with or without the trailing newline.
func (r *Registry) Preload(directory string) ([]Library, error) {
	paths, err := findLuaFiles(directory)
	if err != nil {
		return nil, fmt.Errorf("read the scripts directory: %w", err)
	}
	var libraries []Library
	type definition struct{ path, code string }
	defined := map[string]definition{}
	for _, path := range paths {
		library, err := r.preloadFile(path)
		if err != nil {
			return nil, LocateError(path, err)
		}
		if library == nil {
			continue
		}
		if earlier, ok := defined[library.Name]; !ok {
			defined[library.Name] = definition{path, library.Code}
			libraries = append(libraries, *library)
		} else if earlier.code != library.Code {
			return nil, fmt.Errorf("%s and %s are different libraries with one name, %q", earlier.path, path, library.Name)
		}
	}
	return libraries, nil
}

// LocateError prefixes err with path, and with the line number if err is a *lua.SyntaxError.
func LocateError(path string, err error) error {
	if syntax, ok := errors.AsType[*lua.SyntaxError](err); ok {
		return fmt.Errorf("%s:%d: %s", path, syntax.Line, syntax.Message)
	}
	return fmt.Errorf("%s: %w", path, err)
}

// preloadFile returns the library in the file at path, or registers the script in it and returns nil.
func (r *Registry) preloadFile(path string) (*Library, error) {
	if info, err := os.Stat(path); err == nil && info.Size() > r.maxBytes {
		return nil, fmt.Errorf("%d bytes do not fit the script registry, whose limit is %d", info.Size(), r.maxBytes)
	}
	source, variants, err := readSourceFile(path)
	if err != nil {
		return nil, err
	}
	if _, isLibrary := ParseLibraryName(source); isLibrary {
		stored, library, err := PrepareLibrary(string(source), r.keyMapping != nil)
		if err == nil && library == nil {
			library, err = ParseLibrary(stored) // for the cause
		}
		if err != nil {
			return nil, err
		}
		library.Code = stored
		return library, nil
	}
	if err := ValidateShebang(source); err != nil {
		return nil, err
	}
	s := r.Prepare(source)
	if !s.parsed {
		if err := lua.CheckSyntax(source); err != nil {
			return nil, err
		}
	}
	return nil, r.pinScript(s, variants)
}

// pinScript registers s as preloaded and due for the script store, and also indexes it under the SHA of each of variants.
func (r *Registry) pinScript(s *Script, variants [][]byte) error {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	e, _ := r.admitScript(s, preloaded)
	if e == nil {
		return r.newTooLargeError(s)
	}
	e.requestedTier = TierLoaded
	r.mayHaveUnstored.Store(true)
	for _, variant := range variants {
		sha := computeSHA(variant)
		if known := r.index.findBySHA(sha); known == nil || known.origin != preloaded {
			r.index.addSHA(sha, e)
		}
	}
	return nil
}
