// A Go program that spends its time in a leaf without a frame, in C, and in a callback from C, until it is killed.
package main

/*
void callback(void);

// This uses rbp as an ordinary register where the compiler's options allow that.
static __attribute__((noinline)) long spin(long rounds) {
	long a = 1, b = 2, c = 3, d = 4, e = 5, f = 6, g = 7, h = 8, i = 9, j = 10, k = 11, l = 12, m = 13;
	while (rounds--) {
		a += m, b ^= a, c += b, d ^= c, e += d, f ^= e, g += f, h ^= g, i += h, j ^= i, k += j, l ^= k, m += l;
	}
	return m;
}

static volatile long sink;

static long with_result(long rounds) { return spin(rounds) + 1; }
static __attribute__((noinline)) void without_result(long rounds) { sink = spin(rounds); }
static void call_back(void) { callback(); }
*/
import "C"

import (
	"fmt"
	"os"
	"strconv"
)

var sink, rounds uint64

//go:noinline
func leaf() {
	for i := uint64(0); i < 4*rounds; i++ {
		sink += i
	}
}

//go:noinline
func callLeaf() { leaf() }

//go:noinline
func callWithResult() { C.with_result(C.long(rounds)) }

//go:noinline
func callWithoutResult() { C.without_result(C.long(rounds)) }

//go:noinline
func callBack() { C.call_back() }

//export callback
func callback() { leaf() }

func main() {
	rounds, _ = strconv.ParseUint(os.Args[1], 10, 64)
	fmt.Println("ready")
	for {
		callLeaf()
		callWithResult()
		callWithoutResult()
		callBack()
	}
}
