// Writes cpu.pprof and heap.pprof with Go's own profiler.
package main

import (
	"crypto/sha256"
	"os"
	"runtime"
	"runtime/pprof"
	"sort"
	"time"
)

var kept [][]byte

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func work() {
	block := make([]byte, 1<<18)
	sum := sha256.Sum256(block)
	copy(block, sum[:])
	sort.Slice(block[:20000], func(a, b int) bool { return block[a] < block[b] })
	kept = append(kept[max(0, len(kept)-50):], block)
}

func main() {
	cpu, err := os.Create("cpu.pprof")
	check(err)
	check(pprof.StartCPUProfile(cpu))
	for start := time.Now(); time.Since(start) < time.Second; {
		work()
	}
	pprof.StopCPUProfile()
	runtime.GC()
	heap, err := os.Create("heap.pprof")
	check(err)
	check(pprof.WriteHeapProfile(heap))
}
