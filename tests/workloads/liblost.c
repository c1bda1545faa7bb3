// For `losses`.
void in_library(volatile char *page) { *page = 1; }
