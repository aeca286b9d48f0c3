// Package examples holds the example scripts, for the tests and the benchmark.
package examples

import "embed"

//go:generate sh -c "./make-library.sh > library.lua"

// Library is a function library with every script as a function of its name.
//
//go:embed library.lua
var Library string

//go:embed scripts/*.lua
var scripts embed.FS

// Script returns the source of scripts/NAME.lua. It panics if there is none.
func Script(name string) string {
	source, err := scripts.ReadFile("scripts/" + name + ".lua")
	if err != nil {
		panic(err)
	}
	return string(source)
}
