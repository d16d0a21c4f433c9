// A Go program that spends its time on one line of step, which is inlined into twice, and that into grind.
package main

import (
	"syscall"
	"time"
)

var sink uint64

func step(x uint64) uint64 {
	return ((x*x+1)/(x|3)*x+7)/(x|5) + x/(x>>7|1) // The hot line.
}

func twice(x uint64) uint64 {
	return step(x) + 1
}

//go:noinline
func grind(x uint64) uint64 {
	for i := 0; i < 100000; i++ {
		x = twice(x)
	}
	return x
}

func main() {
	var usage syscall.Rusage
	for time.Duration(usage.Utime.Nano()) < 200*time.Millisecond {
		sink = grind(sink)
		syscall.Getrusage(syscall.RUSAGE_SELF, &usage)
	}
}
