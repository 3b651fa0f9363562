/* Whether a process lives is the kernel's word: it locks a byte of the segment that is its alone. */
#include "segment.h"

#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#define FIRST_LIFE_BYTE 16

static struct flock life_byte(uint64_t life)
{
    return (struct flock){.l_type = F_WRLCK, .l_start = (off_t)(FIRST_LIFE_BYTE + (life & LIFE_MASK)), .l_len = 1};
}

/* A lent life is shared: it lasts as long as any of the descriptions that lock it. */
int life_lock(int fd, uint64_t life)
{
    struct flock lock = life_byte(life);
    lock.l_type = life & LIFE_LENT ? F_RDLCK : F_WRLCK;
    return fcntl(fd, life & LIFE_FRAGILE ? F_SETLK : F_OFD_SETLK, &lock) ? -errno : 0;
}

uint64_t life_new(Segment *segment, uint64_t flags)
{
    return flags | (ADD(segment->header->lives, 1) << LIFE_PID_BITS | process.pid) % LIFE_LENT;
}

/* Only a mapping keeps the description open: no child inherits it, and no close() can end it. */
int life_pin(Segment *segment, uint64_t flags, uint64_t *pinned, void **pin)
{
    uint64_t life = life_new(segment, flags);
    int fd = segment_reopen(segment);
    if (fd < 0)
        return fd;
    int result = life_lock(fd, life);
    void *page = result ? MAP_FAILED : mmap(NULL, 1, PROT_NONE, MAP_SHARED, fd, 0);
    if (page != MAP_FAILED && !madvise(page, 1, MADV_DONTFORK)) {
        *pin = page;
        *pinned = life;
    } else if (!result) {
        result = -errno;
        if (page != MAP_FAILED)
            life_unpin(page);
    }
    close(fd);
    return result;
}

void life_unpin(void *pin) { munmap(pin, 1); }

static int take_by_mapping(Segment *segment) { return life_pin(segment, 0, &segment->life, &segment->life_page); }

/* The caller keeps forks out meanwhile. */
int life_take(Segment *segment)
{
    int result = take_by_mapping(segment);
    if (result != -EACCES || !segment_is_file(segment, segment->fd))
        return result;
    /* Forked after giving up the right to open the file. A per-process lock ends when any descriptor
     * of the file is closed, so others do not take its end alone for a death. */
    uint64_t life = life_new(segment, LIFE_FRAGILE);
    if (!(result = life_lock(segment->fd, life)))
        segment->life = life;
    return result;
}

/* At once, because the child may be about to give up its privileges. A failure shows at first use. */
void life_renew_in_child(Segment *segment)
{
    segment->life = 0;
    segment->life_page = NULL;
    take_by_mapping(segment);
}

void life_end(Segment *segment)
{
    if (segment->life_page)
        life_unpin(segment->life_page);
    segment->life_page = NULL;
    segment->life = 0;
}

/* 1 if alive, 0 if not. F_GETLK misses this process's own lock, and F_OFD_GETLK one held through `fd`. */
static int life_probe(int fd, uint64_t life)
{
    struct flock lock = life_byte(life);
    if (fcntl(fd, F_GETLK, &lock))
        return -errno;
    if (lock.l_type != F_UNLCK)
        return 1;
    lock = life_byte(life);
    return fcntl(fd, F_OFD_GETLK, &lock) ? -errno : lock.l_type != F_UNLCK;
}

static bool pid_has_ended(uint32_t pid)
{
    struct pollfd ended = {.fd = (int)syscall(SYS_pidfd_open, pid, 0), .events = POLLIN};
    if (ended.fd < 0)
        return errno == ESRCH || (kill((pid_t)pid, 0) && errno == ESRCH);
    bool is_zombie = poll(&ended, 1, 0) == 1 && ended.revents & POLLIN;
    close(ended.fd);
    return is_zombie;
}

/* As life_probe, through a descriptor that is known to have been the segment's. */
static int probe_checked(Segment *segment, uint64_t life)
{
    int fd = LOAD(segment->fd);
    if (life_probe(fd, life) == 1 && segment_is_file(segment, fd))
        return 1;
    int alive = (fd = segment_descriptor(segment)) < 0 ? fd : life_probe(fd, life);
    return segment_is_file(segment, fd) ? alive : -EBADF;
}

/* Unknown means alive. The pid, if it is of our namespace, has a say only where the lock cannot be
 * trusted or seen: both take a process that has given up its privileges and closed our descriptors. */
static bool verdict(int alive, uint64_t life, uint64_t pid_namespace)
{
    bool in_doubt = alive < 0 ? !(life & LIFE_LENT) : !alive && life & LIFE_FRAGILE;
    return in_doubt && pid_namespace && pid_namespace == process.pid_namespace ? pid_has_ended(life_pid(life)) : !alive;
}

/* For inspection, which has a descriptor and no attachment. */
int life_looks_ended(int fd, uint64_t life, uint64_t pid_namespace)
{
    return verdict(life_probe(fd, life), life, pid_namespace);
}

bool life_has_ended(Segment *segment, uint64_t life, uint64_t pid_namespace)
{
    if (life == segment->life)
        return false;
    if (life == LIFE_ORPHAN || segment->is_sole_user)
        return true;
    return verdict(probe_checked(segment, life), life, pid_namespace);
}

/* The kernel names any one lock in a range, not the lowest, so both sides of it are searched. */
static int list_range(int fd, off_t start, off_t end, uint32_t *pids, int count, int capacity)
{
    while (start < end && count < capacity) {
        struct flock lock = {.l_type = F_WRLCK, .l_start = start, .l_len = end - start};
        if (fcntl(fd, F_OFD_GETLK, &lock) || lock.l_type == F_UNLCK || lock.l_len != 1)
            break;
        pids[count++] = life_pid((uint64_t)lock.l_start - FIRST_LIFE_BYTE);
        count = list_range(fd, start, lock.l_start, pids, count, capacity);
        start = lock.l_start + 1;
    }
    return count;
}

/* The pids of the processes that have the segment open, each as it knows itself. */
int life_list(int fd, uint32_t *pids, int capacity)
{
    return list_range(fd, FIRST_LIFE_BYTE, FIRST_LIFE_BYTE + LIFE_MASK, pids, 0, capacity);
}
