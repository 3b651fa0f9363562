/* One job's share in one hold, as `run` sees it. Making one changes nothing, and each later step is
 * one call, so that no interrupt leaves a token open or a loan unended. */
#include "binding.h"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#define LOWEST_TOKEN 32 /* scripts redirect 0 to 9 as they please */

typedef struct Share {
    PyObject_HEAD
    Enterable *hold;
    Claim *claim;
    uint64_t serial;
    uint32_t pid, shown_before;
    bool is_lent;
    int tokens[2], token_count;
    pthread_t lender;
    struct Share *next; /* among those with tokens */
} Share;

static Share *with_tokens;

static void close_tokens(Share *share)
{
    Share **link = &with_tokens;
    while (*link && *link != share)
        link = &(*link)->next;
    if (*link)
        *link = share->next;
    while (share->token_count)
        close(share->tokens[--share->token_count]);
}

/* Another thread's fork is no job, and must not keep a dead one's hold. */
void shares_start_child(void)
{
    for (Share *share = with_tokens, *next; share; share = next) {
        next = share->next;
        if (!pthread_equal(share->lender, pthread_self()))
            close_tokens(share);
    }
}

static Claim *claim_of(const Share *share)
{
    if (claim_is_still_held(share->claim, share->serial))
        return share->claim;
    return (Claim *)handle_fail(share->hold->entry.handle, "not held", share->hold->entry.want);
}

/* The newest permit may be a signal handler's. */
static Claim *permit_claim(Enterable *hold, long index)
{
    Attachment *attachment = PyErr_Occurred() ? NULL : handle_attachment(hold->entry.handle);
    if (!attachment)
        return NULL;
    for (Claim *claim = attachment->held; claim; claim = claim->next)
        if (claim_has(claim, hold->entry.want) && (PEEK(claim->seat->permit) & PERMIT_INDEX) == index)
            return claim;
    return (Claim *)handle_fail(hold->entry.handle, "not held", hold->entry.want);
}

PyObject *share_new(Enterable *hold, PyObject *permit_index)
{
    Claim *claim = permit_index == Py_None ? entry_own_claim(&hold->entry) : permit_claim(hold, PyLong_AsLong(permit_index));
    uint64_t serial = claim ? claim->serial : 0;
    Share *share = claim ? (Share *)PyType_GenericAlloc(&ShareType, 0) : NULL;
    if (share) {
        share->hold = (Enterable *)Py_NewRef(hold);
        share->claim = claim;
        share->serial = serial;
    }
    return (PyObject *)share;
}

static void share_dealloc(Share *share)
{
    close_tokens(share);
    Py_DECREF(share->hold);
    PyObject_Free(share);
}

static int keep_copy(Share *share, int fd)
{
    int copy = fcntl(fd, F_DUPFD_CLOEXEC, LOWEST_TOKEN);
    if (copy < 0)
        return -errno;
    share->tokens[share->token_count++] = copy;
    return 0;
}

static int open_tokens(Share *share, Segment *segment, const Loan *loan)
{
    share->lender = pthread_self();
    share->next = with_tokens;
    with_tokens = share;
    int fd = segment_token(segment, loan->life, loan->token_life);
    if (fd < 0)
        return fd;
    int result = keep_copy(share, fd);
    close(fd);
    return result || segment->tripwire_fd < 0 ? result : keep_copy(share, segment->tripwire_fd);
}

static PyObject *share_lend(Share *share, PyObject *Py_UNUSED(unused))
{
    Claim *claim = claim_of(share);
    if (!claim)
        return NULL;
    int result = share->is_lent ? -EALREADY : loan_begin_job(claim);
    if (!result) {
        share->is_lent = true;
        share->pid = process.pid;
        share->shown_before = PEEK(claim->seat->pid);
        result = open_tokens(share, &claim->attachment->segment, &claim->loan);
    }
    if (result)
        return raise_errno(claim->attachment->name, result);
    return Py_BuildValue(share->token_count == 2 ? "[ii]" : "[i]", share->tokens[0], share->tokens[1]);
}

static PyObject *share_hand_to(Share *share, PyObject *number)
{
    uint32_t pid = (uint32_t)PyLong_AsUnsignedLong(number);
    close_tokens(share);
    Claim *claim = PyErr_Occurred() ? NULL : claim_of(share);
    if (!claim)
        return NULL;
    POKE(claim->seat->permit, PEEK(claim->seat->permit) & ~(uint32_t)PERMIT_SPOILED); /* the job has been told */
    loan_show_job(claim, share->pid = pid);
    Py_RETURN_NONE;
}

static PyObject *share_take_back(Share *share, PyObject *job_died)
{
    close_tokens(share);
    if (!share->is_lent)
        Py_RETURN_NONE;
    share->is_lent = false;
    Claim *claim = claim_of(share);
    if (!claim)
        return NULL;
    if (!loan_end_job(claim, job_died == Py_True ? share->pid : 0, share->shown_before))
        Py_RETURN_NONE;
    Attachment *attachment = claim->attachment;
    int result = UNTIL_GUARDED(share->hold->entry.handle, attachment, NEVER,
                               claim_is_still_held(claim, share->serial) ? loan_mark_death(claim, share->pid) : 0);
    return result < 0 ? NULL : Py_NewRef(Py_None);
}

PyTypeObject ShareType = {
    TYPE("Share"),
    .tp_basicsize = sizeof(Share),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_dealloc = (destructor)share_dealloc,
    .tp_methods = (PyMethodDef[]){
        METHOD("lend", share_lend, METH_NOARGS, "The descriptors for the job to inherit."),
        METHOD("hand_to", share_hand_to, METH_O, "The job has started, with this pid."),
        METHOD("take_back", share_take_back, METH_O, "The job has ended: true if it died, or may be running."),
        {NULL}},
};
