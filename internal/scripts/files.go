package scripts

import (
	"bytes"
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// SourcePath is a Lua file, or a file or subdirectory that cannot be read because of Err.
type SourcePath struct {
	Path string
	Err  error
}

// findLuaFiles returns the paths of the .lua files under directory. It fails if any entry cannot be read.
func findLuaFiles(directory string) ([]string, error) {
	files, err := listDirectory(directory, map[string]bool{})
	paths := make([]string, len(files))
	for i, file := range files {
		paths[i], err = file.Path, cmp.Or(err, file.Err)
	}
	return paths, err
}

// listDirectory returns the .lua files under directory, recursively. visited holds resolved paths, so a file with
// several symlinks is returned once. Hidden names are skipped, which covers editors' lock files and the "..data"
// directories of a Kubernetes volume.
func listDirectory(directory string, visited map[string]bool) ([]SourcePath, error) {
	entries, err := os.ReadDir(directory)
	if err != nil {
		return nil, err
	}
	var files []SourcePath
	for _, entry := range entries {
		if strings.HasPrefix(entry.Name(), ".") {
			continue
		}
		path, isLuaFile := filepath.Join(directory, entry.Name()), strings.EqualFold(filepath.Ext(entry.Name()), ".lua")
		info, err := os.Stat(path)
		if err != nil && (isLuaFile || entry.IsDir()) {
			files = append(files, SourcePath{path, err})
		}
		if err != nil || !info.IsDir() && (!isLuaFile || !info.Mode().IsRegular()) {
			continue
		}
		entryFiles := []SourcePath{{Path: path}}
		target, err := filepath.EvalSymlinks(path)
		if err == nil && visited[target] {
			continue
		}
		if visited[target] = true; err == nil && info.IsDir() {
			entryFiles, err = listDirectory(path, visited)
		}
		if err != nil {
			entryFiles = []SourcePath{{path, err}}
		}
		files = append(files, entryFiles...)
	}
	return files, nil
}

// readSourceFile returns the file at path as UTF-8 without a byte order mark, and with LF for CRLF. variants are the
// texts that a client may have read from the same file.
func readSourceFile(path string) (normalized []byte, variants [][]byte, err error) {
	raw, err := os.ReadFile(path)
	if err != nil {
		return nil, nil, err
	}
	decoded, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), raw)
	replaceCRLF := func(text []byte) []byte { return bytes.ReplaceAll(text, []byte("\r\n"), []byte("\n")) }
	normalized = replaceCRLF(decoded)
	for _, variant := range [][]byte{raw, replaceCRLF(raw), decoded, normalized} {
		// A shell's "$(cat file)" strips trailing line feeds, but not carriage returns.
		variants = append(variants, variant, bytes.TrimRight(variant, "\n"), bytes.TrimRight(variant, "\r\n"))
	}
	slices.SortFunc(variants, bytes.Compare)
	return normalized, slices.CompactFunc(variants, bytes.Equal), err
}

// ListSourcePaths returns path if it is a file, or the files that Preload would read if it is a directory.
func ListSourcePaths(path string) ([]SourcePath, error) {
	info, err := os.Stat(path)
	switch {
	case err != nil:
		return nil, err
	case info.IsDir():
		return listDirectory(path, map[string]bool{})
	case !info.Mode().IsRegular():
		return nil, fmt.Errorf("%s is neither a file nor a directory", path)
	}
	return []SourcePath{{Path: path}}, nil
}

// ReadSource returns the Lua file at path, normalized as by Preload: no byte order mark, and LF for CRLF. shas are
// those of the texts that a client may have read from it.
func ReadSource(path string) (source []byte, shas []string, err error) {
	if info, err := os.Stat(path); err == nil && info.Size() > MaxLibraryBytes {
		return nil, nil, fmt.Errorf("the file has %d bytes, and at most %d can be analysed", info.Size(), MaxLibraryBytes)
	}
	source, variants, err := readSourceFile(path)
	for _, variant := range variants {
		shas = append(shas, SHA(variant))
	}
	return source, shas, err
}
