// The library that losses.c loads.
void in_library(volatile char *page) { *page = 1; }
