/* Preloaded after AddressSanitizer. gcc 12's does not hold its allocator's locks across a fork, so a child hangs
 * if another thread was inside, as one that starts or ends often is. So a fork first waits until the other threads
 * sleep. They soon do, since the forking thread has the GIL. */
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MOST_NAPS 5000

static bool is_running(DIR *threads, const char *thread)
{
    char path[300], text[128] = "";
    snprintf(path, sizeof path, "%s/stat", thread);
    int fd = openat(dirfd(threads), path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return false;
    const char *name_end = read(fd, text, sizeof text - 1) > 0 ? strrchr(text, ')') : NULL;
    close(fd);
    return name_end && (name_end[2] == 'R' || name_end[2] == 'D');
}

/* This thread counts too. */
static int count_running(void)
{
    DIR *threads = opendir("/proc/self/task");
    int count = 0;
    if (!threads)
        return 0;
    for (struct dirent *thread; (thread = readdir(threads));)
        count += atoi(thread->d_name) && is_running(threads, thread->d_name);
    closedir(threads);
    return count;
}

static void wait_for_calm(void)
{
    int saved = errno;
    for (int naps = 0; naps < MOST_NAPS && count_running() > 1; naps++)
        usleep(200);
    errno = saved;
}

__attribute__((constructor)) static void install(void) { pthread_atfork(wait_for_calm, NULL, NULL); }
