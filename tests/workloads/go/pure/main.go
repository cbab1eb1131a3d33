// Splits its time 60/40 between two chains of calls. With an argument, it waits for a line first.
package main

import (
	"bufio"
	"fmt"
	"os"
)

var sink uint64

// Small enough to be inlined.
func step(x uint64) uint64 { return x*6364136223846793005 + 1 }

// A leaf with no frame of its own.
//
//go:noinline
func spin(rounds int) {
	x := sink
	for i := 0; i < rounds; i++ {
		x = step(step(step(x)>>1) >> 1) // line of the loop
	}
	sink = x
}

//go:noinline
func heavyInner() { spin(3_000_000) }

//go:noinline
func heavyMiddle() { heavyInner() }

//go:noinline
func heavyOuter() { heavyMiddle() }

//go:noinline
func lightInner() { spin(2_000_000) }

//go:noinline
func lightMiddle() { lightInner() }

//go:noinline
func lightOuter() { lightMiddle() }

func main() {
	if len(os.Args) > 1 {
		fmt.Println("ready 1")
		bufio.NewScanner(os.Stdin).Scan()
	}
	for round := 0; round < 80; round++ {
		heavyOuter()
		lightOuter()
	}
}
