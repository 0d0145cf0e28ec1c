// How the stand-in libraries hand a call to the cudasim process. wire.go is the other end.

#include <stddef.h>
#include <stdint.h>

struct request {
	char function[40];
	uint64_t process, bytes; // the size of the data that follows
	uint64_t args[9];
};

struct reply {
	uint64_t status, value;
	char text[240];
};

// cudasim_call returns failure, and calls nothing, if the variable CUDASIM_FAIL names the function.
struct reply cudasim_call(const char *function, struct request request, const void *data, unsigned failure);

#define CUDASIM_IN_PROGRESS 7

#define WORD(pointer) ((uint64_t)(uintptr_t)(pointer))
#define CALL_WITH(data, size, ...) cudasim_call(__func__, (struct request){.bytes = (size), .args = {__VA_ARGS__}}, (data), FAILURE)
#define CALL(...) CALL_WITH(NULL, 0, __VA_ARGS__)

// FORWARD is the body of a function that has no result but its status, and FETCH of one that has one more.
#define FORWARD(...) { return CALL(__VA_ARGS__).status; }
#define FETCH(result, ...) { \
	struct reply reply = CALL(__VA_ARGS__); \
	*(result) = (__typeof__(*(result)))reply.value; \
	return reply.status; \
}
