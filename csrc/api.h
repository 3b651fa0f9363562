/* What Python reaches through cffi, which reads this file. The hot calls are in python/. */

typedef enum { REMOVE_IF_WORTHLESS, REMOVE_DRY_RUN, REMOVE_IF_OURS, REMOVE_ANYTHING } Removal;

enum { NOTICE_HOLDER_DIED, NOTICE_TAKER_DIED, NOTICE_SET_ASIDE };

/* How an entry behaves towards the holds of its own process. */
enum {
    RULE_NESTS = 1,  /* its owner may enter again */
    RULE_OWNED = 2,  /* only its owner may release it */
    RULE_SCOPED = 4, /* it is a group() block */
    RULE_FOR_JOB = 8 /* it is `run`'s, so an abandoned permit stays so until a job has been told */
};

int identity_check(const Identity *identity, uint64_t file_size);
uint64_t identity_seats_offset(const Identity *identity);
uint64_t identity_permits_offset(const Identity *identity);
int life_looks_ended(int fd, uint64_t life, uint64_t pid_namespace);
int life_list(int fd, uint32_t *pids, int capacity);
int segment_remove(const char *file, int fd, Removal removal);
uint64_t shared_clock(void);
int install_types(uintptr_t module);
