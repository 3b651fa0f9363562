/* Creating, joining, leaving and removing a segment, so that one name is never two objects. */
#include "seat.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define TRIPWIRE_RANGE (UINT64_C(1) << 20)
#define TRIPWIRE_DIGITS 10
#define EXIT_PATIENCE (100 * MILLISECOND)

/* Held while descriptors exist that a child must not inherit unawares. */
static pthread_mutex_t no_forks = PTHREAD_MUTEX_INITIALIZER;
static Segment *attached;
static int active_threads;
static bool exiting;

static void keep_forks_out(void) { pthread_mutex_lock(&no_forks); }
static void let_forks_in(void) { pthread_mutex_unlock(&no_forks); }

static void start_child(void)
{
    int saved = errno;
    process_identify();
    active_threads = 0;
    for (Segment *segment = attached; segment; segment = segment->next) {
        segment->lane = 0;
        segment->notices = NULL;
        segment->patrol_at = 0;
        life_renew_in_child(segment);
    }
    let_forks_in();
    errno = saved;
}

void lifetime_start(void)
{
    process_identify();
    pthread_atfork(keep_forks_out, let_forks_in, start_child);
}

static int adopt_file(Segment *segment, const char *file, int fd, struct stat *status)
{
    *segment = (Segment){.fd = fd, .tripwire_fd = -1};
    snprintf(segment->file, sizeof segment->file, "%s", file);
    if (fstat(fd, status))
        return -errno;
    segment->device = status->st_dev;
    segment->inode = status->st_ino;
    return 0;
}

static int map_existing(Segment *segment, const struct stat *status)
{
    Identity identity;
    if (!S_ISREG(status->st_mode) || pread(segment->fd, &identity, sizeof identity, 0) != sizeof identity)
        return -EUCLEAN;
    int result = identity_check(&identity, (uint64_t)status->st_size);
    return result ? result : segment_map(segment, &identity);
}

static bool is_linked(int fd)
{
    struct stat status;
    return !fstat(fd, &status) && status.st_nlink > 0;
}

static int remove_as_sole_user(const char *file, int fd, Removal removal)
{
    Segment segment;
    struct stat status;
    int result = adopt_file(&segment, file, fd, &status);
    if (result || status.st_nlink == 0)
        return result ? result : -ENOENT;
    if (removal != REMOVE_ANYTHING) {
        if ((result = map_existing(&segment, &status)))
            return result;
        segment.is_sole_user = true;
        if (removal == REMOVE_IF_WORTHLESS)
            segment_tidy(&segment);
        bool keep = removal != REMOVE_IF_OURS && segment_is_worth_keeping(&segment);
        segment_unmap(&segment);
        notices_drop(&segment);
        if (keep || removal == REMOVE_DRY_RUN)
            return !keep;
    }
    STEP("remove.decided");
    return shm_unlink(file) ? -errno : 1;
}

/* `fd` must be a description that holds no presence, and that no fork shares. */
static int remove_if_unused(const char *file, int fd, Removal removal)
{
    int result = file_lock(fd, F_WRLCK, PRESENCE_BYTE);
    if (result == -EAGAIN) {
        struct flock lock = {.l_type = F_WRLCK, .l_start = PRESENCE_BYTE, .l_len = 1};
        return !fcntl(fd, F_OFD_GETLK, &lock) && lock.l_type == F_RDLCK ? -EBUSY : -EAGAIN;
    }
    if (result)
        return result;
    STEP("remove.alone");
    result = remove_as_sole_user(file, fd, removal);
    file_lock(fd, F_UNLCK, PRESENCE_BYTE);
    return result;
}

/* A fork by another thread may share the description that Python opened, and would keep its locks
 * beyond our death. So they are taken through a new one, made while forks are kept out. */
static int reopen_unshared(const char *file, int fd)
{
    Segment segment;
    struct stat status;
    int result = adopt_file(&segment, file, fd, &status);
    return result ? result : segment_reopen(&segment);
}

/* 1 if removed, 0 if kept; EBUSY while it is open, EAGAIN while somebody else is deciding. */
int segment_remove(const char *file, int shared_fd, Removal removal)
{
    keep_forks_out();
    int fd = reopen_unshared(file, shared_fd), result = fd;
    if (fd >= 0) {
        result = remove_if_unused(file, fd, removal);
        close(fd);
    }
    let_forks_in();
    return result;
}

static bool is_locked(int fd, uint64_t start, uint64_t end)
{
    struct flock lock = {.l_type = F_WRLCK, .l_start = (off_t)start, .l_len = (off_t)(end - start)};
    return start < end && !fcntl(fd, F_OFD_GETLK, &lock) && lock.l_type != F_UNLCK;
}

/* Users lock a byte of the directory that stands for the name and the inode. A lock elsewhere in
 * the name's range belongs to a user of a segment that was removed under it. */
static int set_tripwire(Segment *segment)
{
    struct stat status;
    size_t length = strlen(segment->file);
    const char *digits = segment->file + length - LESSER(length, TRIPWIRE_DIGITS);
    uint64_t start = strtoull(digits, NULL, 16) * TRIPWIRE_RANGE, own = start + segment->inode % TRIPWIRE_RANGE;
    int fd = segment->tripwire_fd = open(SHM_DIRECTORY, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd < 0 || fstat(fd, &status))
        return -errno;
    segment->directory_inode = status.st_ino;
    int result = file_lock(fd, F_RDLCK, own);
    if (result)
        return result;
    STEP("open.tripwire");
    bool tripped = is_locked(fd, start, own) || is_locked(fd, own + 1, start + TRIPWIRE_RANGE);
    return !is_linked(segment->fd) ? -EAGAIN : tripped ? -EIDRM : 0;
}

static void detach(Segment *segment)
{
    struct stat status;
    if (segment->tripwire_fd >= 0 && !fstat(segment->tripwire_fd, &status) &&
        status.st_dev == segment->device && status.st_ino == segment->directory_inode)
        close(segment->tripwire_fd);
    life_end(segment);
    segment_unmap(segment);
    notices_drop(segment);
    if (segment_is_file(segment, segment->fd))
        close(segment->fd);
    STEP("close.detached");
    int fd = file_open(segment->file);
    if (fd >= 0) {
        if (segment_is_file(segment, fd))
            remove_if_unused(segment->file, fd, REMOVE_IF_WORTHLESS);
        close(fd);
    }
}

/* The last steps of creating and of joining, with presence held and the file mapped. */
static int attach(Segment *segment)
{
    /* Nothing ever creates a private object's name a second time. */
    int result = segment->identity.is_private ? (is_linked(segment->fd) ? 0 : -EAGAIN) : set_tripwire(segment);
    if (result || (result = life_take(segment))) {
        detach(segment);
        return result;
    }
    if ((segment->next = attached))
        attached->previous = segment;
    attached = segment;
    STEP("open.attached");
    return 0;
}

static int build(Segment *segment, const Recipe *recipe)
{
    Identity identity = recipe->identity;
    memcpy(identity.magic, "shmlock", sizeof identity.magic);
    identity.version = FORMAT_VERSION;
    identity.word_size = sizeof(void *);
    if (identity_check(&identity, DATA_START))
        return -EINVAL;
    uint64_t seats = identity_seats_offset(&identity), backed = ROUND_UP(seats + 8 * sizeof(Seat), process.page_size);
    int fd = segment->fd, result;
    if (ftruncate(fd, DATA_START) || (recipe->gid != (gid_t)-1 && fchown(fd, (uid_t)-1, recipe->gid)) ||
        fchmod(fd, recipe->mode))
        return -errno;
    if ((result = file_allocate(fd, 0, backed)) || (result = segment_map(segment, &identity)))
        return result;
    STEP("create.allocated");
    Header *header = segment->header;
    header->identity = identity;
    header->seats_backed = (uint32_t)((backed - seats) / sizeof(Seat));
    memcpy(header->name, recipe->name, identity.name_size);
    memcpy(header + 1, recipe->spec, identity.spec_size);
    return file_lock(fd, F_RDLCK, PRESENCE_BYTE);
}

static int publish(const Segment *segment)
{
    char from[32], to[sizeof SHM_DIRECTORY + MAX_FILE_NAME];
    snprintf(from, sizeof from, "/proc/self/fd/%d", segment->fd);
    snprintf(to, sizeof to, SHM_DIRECTORY "/%s", segment->file);
    STEP("create.built");
    if (linkat(AT_FDCWD, from, AT_FDCWD, to, AT_SYMLINK_FOLLOW))
        return errno == EEXIST ? -EAGAIN : -errno;
    STEP("create.linked");
    return 0;
}

static int attach_or_give_up(Segment *segment, int result)
{
    if (result) {
        segment_unmap(segment);
        close(segment->fd);
    } else {
        result = attach(segment);
    }
    let_forks_in();
    return result;
}

/* The file has no name until it is whole, so nobody ever opens half of one. */
int segment_create(Segment *segment, const char *file, const Recipe *recipe)
{
    struct stat status;
    keep_forks_out();
    int fd = open(SHM_DIRECTORY, O_TMPFILE | O_RDWR | O_CLOEXEC, 0600), result = -errno;
    if (fd < 0) {
        let_forks_in();
        return result;
    }
    if (!(result = adopt_file(segment, file, fd, &status)) && !(result = build(segment, recipe)))
        result = publish(segment);
    return attach_or_give_up(segment, result);
}

/* Closes `shared_fd`. Whoever finds the segment without users first does what its last one left undone. */
int segment_join(Segment *segment, const char *file, int shared_fd)
{
    struct stat status;
    keep_forks_out();
    int fd = reopen_unshared(file, shared_fd);
    close(shared_fd);
    if (fd < 0) {
        let_forks_in();
        return fd == -ENOENT ? -EAGAIN : fd;
    }
    int result = adopt_file(segment, file, fd, &status);
    if (!result) {
        int removed = remove_if_unused(file, fd, REMOVE_IF_WORTHLESS);
        bool again = removed == 1 || removed == -ENOENT || removed == -EAGAIN;
        result = again ? -EAGAIN : file_lock(fd, F_RDLCK, PRESENCE_BYTE);
    }
    STEP("open.present");
    return attach_or_give_up(segment, result ? result : map_existing(segment, &status));
}

void segment_leave(Segment *segment)
{
    keep_forks_out();
    if (segment->header) {
        *(segment->previous ? &segment->previous->next : &attached) = segment->next;
        if (segment->next)
            segment->next->previous = segment->previous;
        detach(segment);
    }
    let_forks_in();
}

/* A descriptor with presence and a share in both lives, for a job to inherit. */
int segment_token(Segment *segment, uint64_t life, uint64_t token_life)
{
    int fd = segment_reopen(segment), result;
    if (fd < 0)
        return fd;
    if (!(result = file_lock(fd, F_RDLCK, PRESENCE_BYTE)) && !(result = life_lock(fd, life)) &&
        !(result = life_lock(fd, token_life)))
        return fd;
    close(fd);
    return result;
}

/* Daemon threads outlive the interpreter. They bracket what they do to a segment without its lock,
 * and touch none once this has said no. */
bool activity_begin(void)
{
    ADD(active_threads, 1);
    if (!LOAD(exiting))
        return true;
    activity_end();
    return false;
}

void activity_end(void) { ADD(active_threads, -1); }

/* What is still held stays in the seats, as a dead process's. */
void segments_leave_all(void)
{
    while (attached)
        segment_leave(attached);
}

void segments_leave_at_exit(void)
{
    STORE(exiting, true);
    for (uint64_t until = clock_now() + EXIT_PATIENCE; LOAD(active_threads); sleep_for(100 * MICROSECOND))
        if (clock_now() > until)
            return;
    /* A daemon thread may be at work under a hold for as long as exit() takes, so lives end with the process. */
    for (Segment *segment = attached; segment; segment = segment->next)
        segment->life_page = NULL;
    segments_leave_all();
}
