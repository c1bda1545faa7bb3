// Calls a function with a large frame 500 times, each in a new goroutine whose stack must grow.
package main

//go:noinline
func roomy(index int) int {
	var room [60000]byte
	room[index] = 1
	return int(room[index/2])
}

func main() {
	done := make(chan int)
	for index := 0; index < 500; index++ {
		go func(index int) { done <- roomy(index) }(index)
		<-done
	}
}
