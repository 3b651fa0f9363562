/* put and get, and the other calls on the list of records. */
#include "binding.h"

/* However short the timeout: the guard's holder may only have lost its CPU for a moment. */
#define GUARD_PATIENCE (100 * MILLISECOND)
#define SCAN_BATCH 128

static Wait *wait_of(Waiter *waiter) { return (Wait *)((char *)waiter - offsetof(Wait, waiter)); }

/* What a step of a wait makes of the store's answer. */
static int refused(Wait *wait, int result)
{
    wait->was_busy = result == -EBUSY;
    if (result == -EAGAIN || result == -EBUSY)
        return 0;
    wait_end(wait);
    if (result == -ESHUTDOWN)
        handle_fail(wait->handle, state_line(wait->waiter.want) == LINE_PUT ? "closed to put" : "closed to get", 0);
    else if (!PyErr_Occurred())
        raise_errno(wait->attachment->name, result);
    return -1;
}

/* A last try that ignores the line: Empty and Full must be true when they are said. */
static int expire(Wait *wait)
{
    uint64_t until = clock_now() + (wait->is_async ? 0 : GUARD_PATIENCE);
    int outcome;
    while (!(outcome = wait->plan->conclude(wait)) && wait->was_busy && clock_now() < until)
        if (handle_await_guard(wait->handle, NEVER) || wait->forks != process.forks)
            return PyErr_Occurred() ? -1 : (handle_fail(wait->handle, "forked", 0), -1);
    if (outcome)
        return outcome;
    wait_end(wait);
    if (!handle_report(wait->handle, wait->attachment))
        handle_fail(wait->handle, state_line(wait->waiter.want) == LINE_PUT ? "full" : "empty",
                    state_of(0, wait->was_busy));
    return -1;
}

static int put_inline(Segment *segment, const Parcel *parcel, Bounds bounds, uint64_t *index)
{
    Payload payload = {.size = parcel->size, .encoding = parcel->encoding, .bytes = PyBytes_AS_STRING(parcel->data)};
    return store_put(segment, &payload, bounds, index);
}

static bool is_inline(const Parcel *parcel) { return parcel->size <= LARGEST_INLINE && !parcel->buffers; }

static int put_in_steps(Wait *wait, uint64_t *index)
{
    Segment *segment = &wait->attachment->segment;
    Payload *payload = &wait->payload;
    if (!payload->offset) {
        Payload staged = {.size = wait->parcel.size, .encoding = wait->parcel.encoding};
        if (staged.size > LARGEST_PACKED) /* what the dead had staged may be what has filled the file system */
            seats_patrol_in_passing(segment, clock_coarse());
        int result = store_stage(segment, wait->claim->seat, &staged, PLACE_FLOWING, wait->bounds, 0);
        if (result)
            return result;
        park_leave(&wait->waiter, true);
        *payload = staged;
        if ((result = parcel_write(segment, &wait->parcel, payload)))
            return result;
    }
    return store_publish(segment, wait->claim->seat, payload->offset, 1, payload->size, index);
}

static int conclude_put(Wait *wait)
{
    uint64_t index;
    int result = is_inline(&wait->parcel) ? put_inline(&wait->attachment->segment, &wait->parcel, wait->bounds, &index)
                                          : put_in_steps(wait, &index);
    if (result == -ENOSPC && !wait->payload.offset && seats_patrol(&wait->attachment->segment, PATROL_HOLDERS) > 0)
        return conclude_put(wait);
    if (result)
        return refused(wait, result);
    park_leave(&wait->waiter, true);
    return wait_result(wait, wait->gives_index ? PyLong_FromUnsignedLongLong(index) : Py_NewRef(Py_None));
}

static bool may_put(Waiter *waiter)
{
    Wait *wait = wait_of(waiter);
    return wait->payload.offset || LOAD(waiter->segment->header->store.closed) ||
           store_has_room(waiter->segment, wait->bounds, wait->parcel.size);
}

typedef struct {
    uint64_t timeout, pause_at;
    bool is_async, gives_index;
} PutOptions;

/* Takes the parcel's references. */
static PyObject *put_parcel(Handle *self, Parcel *parcel, PutOptions options)
{
    static const Plan plan = {NULL, conclude_put, expire};
    Attachment *attachment = handle_attachment(self);
    if (UNLIKELY(!attachment))
        return NULL;
    Segment *segment = &attachment->segment;
    const Identity *identity = &segment->identity;
    if (UNLIKELY(identity->max_bytes && parcel->size > identity->max_bytes))
        return PyErr_Format(PyExc_ValueError, "an item of %llu bytes can never fit in %R, whose max_bytes is %llu",
                            (unsigned long long)parcel->size, attachment->name, (unsigned long long)identity->max_bytes);
    Bounds bounds = {identity->size ? identity->size : UNBOUNDED,
                     identity->max_bytes ? identity->max_bytes : identity->size ? UNBOUNDED : options.pause_at};
    const Line *line = &segment->header->lines[LINE_PUT];
    uint64_t index;
    if (LIKELY(is_inline(parcel) && !options.is_async && (!PEEK(line->closes_at) || line_is_open(line, clock_now()))) &&
        !put_inline(segment, parcel, bounds, &index))
        return options.gives_index ? PyLong_FromUnsignedLongLong(index) : Py_NewRef(Py_None);
    Wait *wait = wait_new(self, &plan, options.timeout, options.is_async);
    if (!wait)
        return NULL;
    wait->waiter = (Waiter){.segment = &wait->attachment->segment, .want = state_of(LINE_PUT, 0), .attempt = may_put};
    wait->parcel = *parcel;
    *parcel = (Parcel){0};
    wait->bounds = bounds;
    wait->gives_index = options.gives_index;
    return wait_finish(wait);
}

static PyObject *put(Handle *self, PyObject *item, PutOptions options)
{
    Parcel parcel;
    PyObject *result = parcel_make(item, &parcel) ? NULL : put_parcel(self, &parcel, options);
    parcel_clear(&parcel);
    return result;
}

static inline PyObject *put_with_arguments(Handle *self, bool is_async, FASTCALL)
{
    static const char *const names[] = {"item", "block", "timeout", NULL};
    PyObject *values[3] = {NULL};
    PutOptions options = {.timeout = NEVER, .pause_at = UNBOUNDED, .is_async = is_async};
    if (LIKELY(nargs == 1 && !kwnames))
        values[0] = args[0];
    else if (parse_arguments("put", names, 1, args, nargs, kwnames, values) ||
             parse_queue_timeout(values[1], values[2], &options.timeout))
        return NULL;
    return put(self, values[0], options);
}

static PyObject *records_put(Handle *self, FASTCALL) { return put_with_arguments(self, false, args, nargs, kwnames); }
static PyObject *records_put_async(Handle *self, FASTCALL) { return put_with_arguments(self, true, args, nargs, kwnames); }

static PyObject *records_put_nowait(Handle *self, FASTCALL)
{
    static const char *const names[] = {"item", NULL};
    PyObject *item = NULL;
    return parse_arguments("put_nowait", names, 1, args, nargs, kwnames, &item)
               ? NULL
               : put(self, item, (PutOptions){.pause_at = UNBOUNDED});
}

static PyObject *records_put_paced(Handle *self, PyObject *args)
{
    PyObject *item;
    unsigned long long pause_at;
    uint64_t timeout;
    return PyArg_ParseTuple(args, "OKO&", &item, &pause_at, timeout_converter, &timeout)
               ? put(self, item, (PutOptions){.timeout = timeout, .pause_at = pause_at})
               : NULL;
}

static PyObject *records_append(Handle *self, PyObject *item)
{
    return put(self, item, (PutOptions){.timeout = NEVER, .pause_at = UNBOUNDED, .gives_index = true});
}

static void finish_task_quietly(Attachment *attachment)
{
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    Claim *claim = attachment->segment.life ? claim_take(attachment) : NULL;
    if (claim) {
        uint64_t until = clock_now() + GUARD_PATIENCE;
        while (store_task_done(&attachment->segment, claim->seat) == -EBUSY && clock_now() < until)
            continue;
        claim_put_back(claim);
    }
    PyErr_Restore(type, value, traceback);
}

void records_finish(Claim *claim, const Payload *payload, uint32_t errand)
{
    errand_begin(claim->seat, errand);
    if (payload->size > LARGEST_FREED_UNDER_GUARD) {
        Py_BEGIN_ALLOW_THREADS
        payload_drop(&claim->attachment->segment, payload);
        Py_END_ALLOW_THREADS
    }
}

/* Copies the item out, drops the claim, and unpickles. `in_hand` is what store_get said. */
static PyObject *deliver(Attachment *attachment, Claim *claim, const Payload *payload, bool in_hand)
{
    Parcel parcel;
    Py_INCREF(attachment);
    int failed = parcel_read(attachment, payload, &parcel);
    STEP("get.copied");
    if (in_hand && claim->forks == process.forks) {
        if (failed)
            errand_begin(claim->seat, ERRAND_UNTAKEN);
        else
            records_finish(claim, payload, ERRAND_GOTTEN);
    }
    claim_drop(claim);
    PyObject *item = failed ? NULL : parcel_open(&parcel);
    if (UNLIKELY(!item && !failed)) /* nobody has it, so nobody would ever say that it is done */
        finish_task_quietly(attachment);
    Py_DECREF(attachment);
    return item;
}

static int conclude_get(Wait *wait)
{
    char buffer[LARGEST_INLINE];
    Payload payload;
    Claim *claim = wait->claim;
    /* Logging runs Python code, so it comes before the item has left the queue. */
    if (handle_report(wait->handle, wait->attachment))
        return -1;
    int result = store_get(&wait->attachment->segment, claim->seat, &payload, wait->errand ? NULL : buffer);
    if (result < 0)
        return refused(wait, result);
    park_leave(&wait->waiter, true);
    wait->claim = NULL;
    if (!wait->errand)
        return wait_result(wait, deliver(wait->attachment, claim, &payload, result));
    errand_adopt(wait->errand, claim, &payload);
    return wait_result(wait, Py_NewRef(Py_None));
}

/* Patrols now and then, or a dead taker's item would wait until the queue ran empty. */
static inline Attachment *prepare_get(Handle *self, bool *may_go_first)
{
    Attachment *attachment = handle_attachment(self);
    if (UNLIKELY(!attachment))
        return NULL;
    Segment *segment = &attachment->segment;
    const Line *line = &segment->header->lines[LINE_GET];
    uint64_t now = line_clock(segment, line);
    if (UNLIKELY(now >= segment->patrol_at))
        seats_patrol_in_passing(segment, now);
    *may_go_first = line_is_open(line, now) && !PEEK(segment->notices);
    return attachment;
}

static PyObject *wait_to_get(Handle *self, PyObject *errand, uint64_t timeout, bool is_async)
{
    static const Plan plan = {NULL, conclude_get, expire};
    Wait *wait = wait_new(self, &plan, timeout, is_async);
    if (!wait)
        return NULL;
    wait->waiter = (Waiter){.segment = &wait->attachment->segment, .want = state_of(LINE_GET, 0), .attempt = store_has_item};
    wait->errand = Py_XNewRef(errand);
    return wait_finish(wait);
}

static PyObject *get(Handle *self, uint64_t timeout, bool is_async)
{
    bool may_go_first;
    const Owner *owner = owner_now();
    Attachment *attachment = LIKELY(owner) ? prepare_get(self, &may_go_first) : NULL;
    if (UNLIKELY(!attachment))
        return NULL;
    if (LIKELY(may_go_first && !is_async && PEEK(attachment->segment.header->store.count))) {
        char buffer[LARGEST_INLINE];
        Payload payload;
        Claim *claim = claim_take(attachment);
        if (UNLIKELY(!claim))
            return NULL;
        seat_sign(claim->seat, owner, 0);
        int result = store_get(&attachment->segment, claim->seat, &payload, buffer);
        if (LIKELY(result >= 0))
            return deliver(attachment, claim, &payload, result);
        claim_drop(claim);
    }
    return wait_to_get(self, NULL, timeout, is_async);
}

PyObject *records_take(Handle *self, PyObject *errand, uint64_t timeout)
{
    bool may_go_first;
    return prepare_get(self, &may_go_first) ? wait_to_get(self, errand, timeout, false) : NULL;
}

static inline PyObject *get_with_arguments(Handle *self, bool is_async, FASTCALL)
{
    static const char *const names[] = {"block", "timeout", NULL};
    PyObject *values[2] = {NULL};
    uint64_t timeout = NEVER;
    if ((nargs || kwnames) && (parse_arguments("get", names, 0, args, nargs, kwnames, values) ||
                               parse_queue_timeout(values[0], values[1], &timeout)))
        return NULL;
    return get(self, timeout, is_async);
}

static PyObject *records_get(Handle *self, FASTCALL) { return get_with_arguments(self, false, args, nargs, kwnames); }
static PyObject *records_get_async(Handle *self, FASTCALL) { return get_with_arguments(self, true, args, nargs, kwnames); }
static PyObject *records_get_nowait(Handle *self, PyObject *Py_UNUSED(unused)) { return get(self, 0, false); }

static PyObject *records_task_done(Handle *self, PyObject *Py_UNUSED(unused))
{
    Attachment *attachment = (Attachment *)Py_XNewRef(handle_attachment(self));
    Claim *claim = attachment ? claim_take(attachment) : NULL;
    int result = claim ? UNTIL_GUARDED(self, attachment, NEVER, store_task_done(&attachment->segment, claim->seat)) : -1;
    if (claim)
        claim_drop(claim);
    Py_XDECREF(attachment);
    return result < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *records_shut_down(Handle *self, PyObject *discard)
{
    Attachment *attachment = handle_attachment(self);
    if (!attachment || UNTIL_GUARDED(self, attachment, NEVER, store_shut_down(&attachment->segment, discard == Py_True)) < 0)
        return NULL;
    Py_RETURN_NONE;
}

static PyObject *records_discard(Handle *self, PyObject *failed)
{
    Attachment *attachment = handle_attachment(self);
    int more = attachment ? UNTIL_GUARDED(self, attachment, NEVER, store_discard(&attachment->segment, failed == Py_True)) : -1;
    return more < 0 ? NULL : PyBool_FromLong(more);
}

static PyObject *change_store(Handle *self, int (*change)(Segment *))
{
    Attachment *attachment = handle_attachment(self);
    return !attachment || UNTIL_GUARDED(self, attachment, NEVER, change(&attachment->segment)) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *records_discard_first_failed(Handle *self, PyObject *Py_UNUSED(unused))
{
    return change_store(self, store_discard_first_failed);
}

static PyObject *records_give_back(Handle *self, PyObject *Py_UNUSED(unused)) { return change_store(self, store_give_back); }

static int read_batch(Handle *self, Attachment *attachment, uint64_t *after, Py_ssize_t most, PyObject *items)
{
    Payload payloads[SCAN_BATCH];
    int count = UNTIL_GUARDED(self, attachment, NEVER,
                              store_scan(&attachment->segment, *after, payloads, (int)LESSER(most, SCAN_BATCH)));
    for (int index = 0; index < count; index++) {
        Parcel parcel;
        PyObject *item = parcel_read(attachment, &payloads[index], &parcel) ? NULL : parcel_open(&parcel);
        int failed = !item || PyList_Append(items, item);
        Py_XDECREF(item);
        if (failed)
            return -1;
        *after = payloads[index].offset;
    }
    return count;
}

static PyObject *records_read(Handle *self, PyObject *args)
{
    unsigned long long start;
    Py_ssize_t position;
    Attachment *attachment = PyArg_ParseTuple(args, "Kn", &start, &position) ? handle_attachment(self) : NULL;
    if (!attachment)
        return NULL;
    Py_INCREF(attachment);
    /* Only a committed count is sure to fall between two batches. */
    Segment *segment = &attachment->segment;
    uint64_t total = 0;
    bool counted = !UNTIL_GUARDED(self, attachment, NEVER, store_read_word(segment, &segment->header->store.count, &total));
    Py_ssize_t wanted = (Py_ssize_t)total - position;
    PyObject *items = counted ? PyList_New(0) : NULL;
    uint64_t after = start;
    int count = items ? 1 : -1;
    while (count > 0 && PyList_GET_SIZE(items) < wanted)
        count = PyErr_CheckSignals() ? -1 : read_batch(self, attachment, &after, wanted - PyList_GET_SIZE(items), items);
    Py_DECREF(attachment);
    if (count < 0)
        Py_CLEAR(items);
    return items ? Py_BuildValue("NK", items, (unsigned long long)after) : NULL;
}

#define PUT_SIGNATURE "($self, /, item, block=True, timeout=None)\n--\n\n"
#define GET_SIGNATURE "($self, /, block=True, timeout=None)\n--\n\n"

PyTypeObject RecordsType = {
    TYPE("Records"),
    .tp_base = &HandleType,
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_methods = (PyMethodDef[]){
        FAST_METHOD("put", records_put,
                    "put" PUT_SIGNATURE "Add an item, waiting for room. Raises queue.Full past `timeout`, or ShutDown.\n\n"
                    "Once this returns, the item outlives its producer."),
        FAST_METHOD("put_nowait", records_put_nowait, "put_nowait($self, /, item)\n--\n\nThe same as put(item, block=False)."),
        FAST_METHOD("put_async", records_put_async, "put_async" PUT_SIGNATURE "put() for a task. Cancelled, it adds nothing."),
        FAST_METHOD("get", records_get,
                    "get" GET_SIGNATURE "Remove and return the oldest item. Raises queue.Empty past `timeout`, or ShutDown.\n\n"
                    "The item is lost if the caller dies with it; take() delivers it again."),
        METHOD("get_nowait", records_get_nowait, METH_NOARGS, "get_nowait($self, /)\n--\n\nThe same as get(block=False)."),
        FAST_METHOD("get_async", records_get_async, "get_async" GET_SIGNATURE "get() for a task. Cancelled, it removes nothing."),
        METHOD("task_done", records_task_done, METH_NOARGS,
               "task_done($self, /)\n--\n\nTell join() that an item from get() has been dealt with."),
        METHOD("__class_getitem__", Py_GenericAlias, METH_O | METH_CLASS, NULL),
        METHOD("_put_paced", records_put_paced, METH_VARARGS, NULL),
        METHOD("_shut_down", records_shut_down, METH_O, NULL),
        METHOD("_discard", records_discard, METH_O, NULL),
        METHOD("_discard_first_failed", records_discard_first_failed, METH_NOARGS, NULL),
        METHOD("_give_back_memory", records_give_back, METH_NOARGS, NULL),
        {NULL}},
};

PyTypeObject LogType = {
    TYPE("Log"),
    .tp_base = &HandleType,
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_methods = (PyMethodDef[]){
        METHOD("append", records_append, METH_O, "append($self, record, /)\n--\n\nAdd a record, and return its index."),
        METHOD("_read", records_read, METH_VARARGS, NULL),
        {NULL}},
};
