// As workloads/callers.c, in a goroutine. Go runs no code of its user's in a signal handler. The
// scene `runtime` takes no faults, and keeps the allocator, the collector and the clock busy.
//
// usage: callers SCENE FAULTS
package main

import (
	"os"
	"strconv"
	"syscall"
	"time"
	"unsafe"
)

const page, pages = 4096, 256

var calls int
var garbage [64][]*int

//go:noinline
func leaf(at *byte) { *at = 1 }

//go:noinline
func descend(at *byte, depth int) {
	if depth > 1 {
		descend(at, depth-1)
	} else {
		leaf(at)
	}
}

func deep(at *byte) { descend(at, 1000) }

func roomy(at *byte) {
	var room [100000]byte
	room[calls%len(room)] = 1
	leaf(at)
	calls += int(room[calls%7])
}

func useRuntime(*byte) {
	for index := range garbage {
		garbage[index] = make([]*int, 1+time.Now().Nanosecond()%8000)
	}
}

func tuckedIn(play func(*byte), at *byte)   { play(at) }
func tuckedAway(play func(*byte), at *byte) { play(at) }

//go:noinline
func wanted[T any](play func(*T), at *T) { play(at) }

//go:noinline
func other(play func(*byte), at *byte) { play(at) }

func mapAt(address uintptr) []byte {
	const fixedNoReplace = 0x100000
	flags := uintptr(syscall.MAP_PRIVATE | syscall.MAP_ANON | fixedNoReplace)
	got, _, failure := syscall.Syscall6(syscall.SYS_MMAP, address, pages*page, 3, flags, ^uintptr(0), 0)
	if failure != 0 {
		panic(failure)
	}
	return unsafe.Slice((*byte)(unsafe.Pointer(got)), pages*page)
}

func freshPage(memory []byte, fault int) *byte {
	if fault%pages == 0 {
		syscall.Madvise(memory, syscall.MADV_DONTNEED)
	}
	return &memory[fault%pages*page]
}

func work(scene string, faults int, done chan bool) {
	play := map[string]func(*byte){
		"leaf": leaf, "inlined": leaf, "deep": deep, "roomy": roomy, "runtime": useRuntime,
	}[scene]
	first, second := mapAt(0x200000000000), mapAt(0x300000000000)
	for fault := 0; fault < faults; fault++ {
		if at := freshPage(first, fault); scene == "inlined" {
			tuckedIn(play, at)
		} else {
			wanted(play, at)
		}
		for more := 3 * fault; more < 3*fault+3; more++ {
			if at := freshPage(second, more); scene == "inlined" {
				tuckedAway(play, at)
			} else {
				other(play, at)
			}
		}
	}
	done <- true
}

func main() {
	faults, _ := strconv.Atoi(os.Args[2])
	done := make(chan bool)
	go work(os.Args[1], faults, done)
	<-done
}
