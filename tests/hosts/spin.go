// A Go program that spins in the function grind until its input ends.
package main

import (
	"fmt"
	"io"
	"os"
)

var sink uint64

//go:noinline
func grind(rounds uint64) {
	for i := uint64(0); i < rounds; i++ {
		sink += i
	}
}

func main() {
	go func() {
		for {
			grind(1000000)
		}
	}()
	fmt.Println("ready")
	io.ReadAll(os.Stdin)
}
