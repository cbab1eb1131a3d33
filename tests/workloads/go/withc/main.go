// Spends half of its time in C that Go calls, and half in Go that C calls back.
package main

// void in_c(void);
// void calls_back(void);
import "C"

import "time"

//export backInGo
func backInGo() {
	for start := time.Now(); time.Since(start) < 500*time.Millisecond; {
	}
}

//go:noinline
func callsC() { C.in_c() }

//go:noinline
func callsThroughC() { C.calls_back() }

func main() {
	callsC()
	callsThroughC()
}
