// An HTTP service whose endpoints carry pprof labels, with a client that calls them in turn.
//
// usage: endpoints [PROFILE]
//
// With PROFILE, it serves for three seconds under Go's own profiler. Without, it serves ten requests
// to each endpoint, which take 1, 2 and 3 page faults from 0x200000000000 on.
package main

import (
	"context"
	"net/http"
	"net/http/httptest"
	"os"
	"runtime/pprof"
	"syscall"
	"time"
	"unsafe"
)

const base, size = 0x200000000000, 1 << 24

var taken, sum uintptr

func takeFaults(count int) {
	for ; count > 0; count-- {
		*(*byte)(unsafe.Pointer(base + taken)) = 1
		taken += uintptr(os.Getpagesize())
	}
}

func compute(amount int) {
	for turn := 0; turn < amount*20000000; turn++ {
		sum = sum*31 + uintptr(turn)
	}
}

func main() {
	flags := syscall.MAP_PRIVATE | syscall.MAP_ANON | syscall.MAP_FIXED
	syscall.Syscall6(syscall.SYS_MMAP, base, size, 3, uintptr(flags), ^uintptr(0), 0)
	syscall.Syscall(syscall.SYS_MADVISE, base, size, syscall.MADV_NOHUGEPAGE)
	work, goesOn := takeFaults, func(round int) bool { return round < 10 }
	if len(os.Args) > 1 {
		file, _ := os.Create(os.Args[1])
		pprof.StartCPUProfile(file)
		defer pprof.StopCPUProfile()
		end := time.Now().Add(3 * time.Second)
		work, goesOn = compute, func(int) bool { return time.Now().Before(end) }
	}
	paths := []string{"/cart", "/login", "/search"}
	routes := http.NewServeMux()
	for index, path := range paths {
		amount, labels := index+1, pprof.Labels("tenant", "shop", "endpoint", path)
		routes.HandleFunc(path, func(_ http.ResponseWriter, request *http.Request) {
			pprof.Do(request.Context(), labels, func(context.Context) { work(amount) })
		})
	}
	for round := 0; goesOn(round); round++ {
		for _, path := range paths {
			routes.ServeHTTP(httptest.NewRecorder(), httptest.NewRequest("GET", path, nil))
		}
	}
	if len(os.Args) == 1 {
		takeFaults(5)
	}
}
