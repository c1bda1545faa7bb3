// Variables in a library, for the workload `labelled`.

long library_kind;
__thread long library_own_kind;
static __thread const char *volatile library_own_query;

void tell(long kind, const char *query) {
    library_kind = library_own_kind = kind;
    library_own_query = query;
}
