// All that cuda.bindings takes from the driver's library by name. stand_in.py supplies every other function.
extern "C" {
void *(*find_function)(const char *name);

int cuGetProcAddress_v2(const char *name, void **function, int, unsigned long long, int *) {
    *function = find_function(name);
    return 0;
}
}
