package main

import (
	"context"
	"os"
	"os/exec"
	"regexp"
	"strconv"
	"strings"
)

// compatibilityLevel selects the cases of resp-compatibility, by the Redis version that they need.
const compatibilityLevel = "7.0.0"

// runCompatibilityCases runs the cases in file with resp-compatibility's own runner, against port.
func (s *settings) runCompatibilityCases(ctx context.Context, file string, port int) (runResult, error) {
	command := exec.Command(s.Python, "resp_compatibility.py", "--testfile", file, "--host", loopbackHost, "--port", strconv.Itoa(port),
		"--specific-version", compatibilityLevel, "--show-failed")
	command.Dir, command.Env = s.CompatibilitySource, append(os.Environ(), "PYTHONDONTWRITEBYTECODE=1", "PYTHONUNBUFFERED=1")
	output, err := s.captureOutput(ctx, command)
	return parseCompatibilityOutput(output), err
}

var (
	passedCasePattern = regexp.MustCompile(`(?m)^test: (.*) passed$`)
	failedCasePattern = regexp.MustCompile(`(?m)^FailedTest\(name=['"](.*?)['"], reason=(.*)\)$`)
)

func parseCompatibilityOutput(output string) runResult {
	result := newAbortedResult(output)
	for _, match := range passedCasePattern.FindAllStringSubmatch(output, -1) {
		result.passed = append(result.passed, match[1])
	}
	for _, match := range failedCasePattern.FindAllStringSubmatch(output, -1) {
		result.failed[match[1]] = match[2]
	}
	if strings.Contains(output, "\nSummary: ") {
		result.abortOutput = ""
	}
	return result
}
