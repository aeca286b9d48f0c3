// Package chaos is the fault injection suite. Pipelining clients append numbered entries to lists through the proxy
// while faults are injected into a real cluster, and FindViolations then compares their replies with the lists.
// Meanwhile other clients scan and count keys and members that do not change. Another test checks the invariants of
// commands over several slots, through planned changes and killed proxies.
//
// The test flags -seed, -duration, -naming, -round-trip-time and -proxy-flags configure a run. A seed determines the
// commands and the faults, but not how they interleave.
package chaos
