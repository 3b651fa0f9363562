/* The methods of the locks. They only turn arguments into an Entry. */
#include "binding.h"

#define READ state_of(LINE_GATE, 0)
#define WRITE (state_of(LINE_GATE, GROUP_ALONE) | STATE_MARKS)

static inline PyObject *acquire(const Entry *entry, Manner manner, FASTCALL)
{
    static const char *const names[] = {"blocking", "timeout", "block", NULL};
    uint64_t timeout = NEVER;
    if (nargs || kwnames) {
        PyObject *values[3] = {NULL};
        if (parse_arguments("acquire", names, 0, args, nargs, kwnames, values) ||
            parse_blocking(values[0], values[2], values[1], &timeout))
            return NULL;
    }
    return entry_acquire(entry, timeout, manner, NULL);
}

static inline PyObject *hold(const char *function, Entry entry, FASTCALL)
{
    static const char *const names[] = {"timeout", NULL};
    PyObject *seconds = NULL;
    if ((nargs || kwnames) && (parse_arguments(function, names, 0, args, nargs, kwnames, &seconds) ||
                               parse_timeout(seconds, NEGATIVE_AS_LOCK, &entry.timeout)))
        return NULL;
    return hold_new(&entry);
}

/* Gated: the abandoned mark and the counts, which every lock has. */

static PyObject *gated_death(Handle *self, PyObject *Py_UNUSED(unused))
{
    const Owner *owner = owner_now();
    Attachment *attachment = owner ? handle_attachment(self) : NULL;
    if (!attachment)
        return NULL;
    bool holds = false;
    for (Claim *claim = attachment->held; claim; claim = claim->next) {
        holds |= same_owner(&claim->owner, owner);
        loan_has_heir(claim); /* so that a repair from here on stands */
    }
    Death death;
    uint64_t deaths = mark_read(&attachment->segment, &death);
    for (Claim *claim = attachment->held; claim; claim = claim->next)
        if (holds ? same_owner(&claim->owner, owner) : !(claim->rules & RULE_OWNED))
            claim->deaths_seen = deaths;
    if (deaths <= LOAD(attachment->segment.header->mark.repaired))
        Py_RETURN_NONE;
    return Py_BuildValue("IIK", death.pid, death.group, (unsigned long long)death.since);
}

static PyObject *gated_mark_repaired(Handle *self, PyObject *Py_UNUSED(unused))
{
    const Owner *owner = owner_now();
    Attachment *attachment = owner ? handle_attachment(self) : NULL;
    if (!attachment)
        return NULL;
    Claim *holder = NULL;
    for (Claim *claim = attachment->held; claim; claim = claim->next)
        if (same_owner(&claim->owner, owner) || (!holder && !(claim->rules & RULE_OWNED)))
            holder = claim;
    if (!holder)
        return handle_fail(self, "not a holder", 0);
    STEP("repair.marking");
    RAISE_TO(attachment->segment.header->mark.repaired, holder->deaths_seen);
    Py_RETURN_NONE;
}

static PyObject *gated_count(Handle *self, PyObject *Py_UNUSED(unused))
{
    Attachment *attachment = handle_attachment(self);
    uint32_t group = 0;
    unsigned long long count = attachment ? gate_count(&attachment->segment, &group) : 0;
    return attachment ? Py_BuildValue("IK", group, count) : NULL;
}

static PyObject *gated_holds(Handle *self, PyObject *want)
{
    Entry entry = {.want = (uint32_t)PyLong_AsUnsignedLong(want), .rules = RULE_OWNED};
    const Owner *owner = PyErr_Occurred() ? NULL : owner_now();
    Attachment *attachment = owner ? handle_attachment(self) : NULL;
    return attachment ? PyBool_FromLong(entry_find_claim(attachment, &entry, owner) != NULL) : NULL;
}

PyTypeObject GatedType = {
    TYPE("Gated"),
    .tp_base = &HandleType,
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_methods = (PyMethodDef[]){
        METHOD("_death", gated_death, METH_NOARGS, NULL),
        METHOD("_mark_repaired", gated_mark_repaired, METH_NOARGS, NULL),
        METHOD("_holds", gated_holds, METH_O, NULL),
        METHOD("_count", gated_count, METH_NOARGS, NULL),
        {NULL}},
};

/* Mutex: one way in. */

static PyObject *mutex_acquire(Handle *self, FASTCALL) { return acquire(&self->entry, AS_CALL, args, nargs, kwnames); }
static PyObject *mutex_acquire_async(Handle *self, FASTCALL) { return acquire(&self->entry, AS_TASK_CALL, args, nargs, kwnames); }
static PyObject *mutex_release(Handle *self, PyObject *Py_UNUSED(unused)) { return entry_release(&self->entry); }
static PyObject *mutex_hold(Handle *self, FASTCALL) { return hold("hold", self->entry, args, nargs, kwnames); }

static PyObject *mutex_owned_depth(Handle *self, PyObject *Py_UNUSED(unused))
{
    const Owner *owner = owner_now();
    Attachment *attachment = owner ? handle_attachment(self) : NULL;
    Claim *claim = attachment ? entry_find_claim(attachment, &self->entry, owner) : NULL;
    return attachment ? PyLong_FromUnsignedLong(claim ? claim->depth : 0) : NULL;
}

static PyObject *mutex_release_save(Handle *self, PyObject *Py_UNUSED(unused))
{
    uint32_t depth;
    return entry_suspend(&self->entry, &depth) ? NULL : PyLong_FromUnsignedLong(depth);
}

static PyObject *mutex_acquire_restore(Handle *self, PyObject *saved)
{
    uint32_t depth = (uint32_t)PyLong_AsUnsignedLong(saved);
    return PyErr_Occurred() || entry_resume(&self->entry, GREATER(depth, 1)) ? NULL : Py_NewRef(Py_None);
}

#define ACQUIRE_SIGNATURE "($self, /, blocking=True, timeout=None, block=...)\n--\n\n"
#define ACQUIRE_DOC \
    "Returns whether it was acquired. `timeout` is in seconds: None or -1 waits for ever, and 0 tries\n" \
    "once, as `blocking=False` does. `block` is multiprocessing's spelling of `blocking`."
#define ASYNC_DOC "The same for a task, without blocking its loop. The task that makes this call is the owner."
#define HOLD_DOC \
    "Use it in `with` or `async with`, or as a decorator. Past `timeout` seconds it raises LockTimeout,\n" \
    "which names the holders, and the body does not run."

PyTypeObject MutexType = {
    TYPE("Mutex"),
    .tp_base = &GatedType,
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_methods = (PyMethodDef[]){
        FAST_METHOD("acquire", mutex_acquire, "acquire" ACQUIRE_SIGNATURE "Wait for the lock.\n\n" ACQUIRE_DOC),
        FAST_METHOD("acquire_async", mutex_acquire_async, "acquire_async" ACQUIRE_SIGNATURE ASYNC_DOC),
        METHOD("release", mutex_release, METH_NOARGS,
               "release($self, /)\n--\n\nRelease the lock. Raises NotHeldError if it is not yours to release."),
        FAST_METHOD("hold", mutex_hold, "hold($self, /, timeout=None)\n--\n\nThe lock, with a timeout.\n\n" HOLD_DOC),
        ENTER_METHOD
        METHOD("_recursion_count", mutex_owned_depth, METH_NOARGS, NULL),
        METHOD("_release_save", mutex_release_save, METH_NOARGS, NULL),
        METHOD("_acquire_restore", mutex_acquire_restore, METH_O, NULL),
        {NULL}},
};

/* Permits: a Mutex whose release takes a count. */

static PyObject *permits_release(Handle *self, FASTCALL)
{
    static const char *const names[] = {"n", NULL};
    PyObject *given = NULL;
    if ((nargs || kwnames) && parse_arguments("release", names, 0, args, nargs, kwnames, &given))
        return NULL;
    if (LIKELY(!given))
        return entry_release_permit(&self->entry, false);
    Py_ssize_t count = PyNumber_AsSsize_t(given, NULL), held = 0;
    if (count < 1)
        return PyErr_Occurred() ? NULL : PyErr_Format(PyExc_ValueError, "n must be one or more");
    for (Claim *claim = self->attachment ? self->attachment->held : NULL; claim; claim = claim->next)
        held++;
    if (self->attachment && held < count)
        return handle_fail(self, "not held", self->entry.want);
    PyObject *done = Py_NewRef(Py_None);
    while (done && count--)
        Py_SETREF(done, entry_release_permit(&self->entry, false));
    return done;
}

PyTypeObject PermitsType = {
    TYPE("Permits"),
    .tp_base = &MutexType,
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_methods = (PyMethodDef[]){
        FAST_METHOD("release", permits_release,
                    "release($self, /, n=1)\n--\n\nGive back `n` of this process's permits: the caller's latest first, a block's last.\n\n"
                    "Raises NotHeldError, and gives back none, if the process has fewer."),
        {NULL}},
};

/* Groups */

static inline int group_entry(Handle *self, PyObject *group, PyObject *barge, Entry *entry)
{
    Attachment *attachment = handle_attachment(self);
    if (UNLIKELY(!attachment))
        return -1;
    int overflow, barges = 0;
    uint64_t count = attachment->segment.identity.size;
    PyObject *number = PyUnicode_CheckExact(group) && self->labels ? PyDict_GetItem(self->labels, group) : group;
    long index = LIKELY(number && PyLong_CheckExact(number)) ? PyLong_AsLongAndOverflow(number, &overflow) : -1;
    if (UNLIKELY((uint64_t)index >= count)) {
        if (!(number = PyObject_CallMethod((PyObject *)self, "_group_index", "(O)", group)))
            return -1;
        index = PyLong_AsLong(number);
        Py_DECREF(number);
    }
    if (barge && (barges = PyObject_IsTrue(barge)) < 0)
        return -1;
    *entry = (Entry){self, state_of(LINE_GATE, (uint32_t)index) | STATE_MARKS, RULE_NESTS, barges ? SPONSOR_ANYONE : 0, NEVER};
    return 0;
}

static PyObject *groups_group(Handle *self, FASTCALL)
{
    static const char *const names[] = {"g", "timeout", "barge", NULL};
    PyObject *values[3] = {NULL};
    Entry entry;
    if (LIKELY(nargs == 1 && !kwnames))
        values[0] = args[0];
    else if (parse_arguments("group", names, 1, args, nargs, kwnames, values))
        return NULL;
    if (group_entry(self, values[0], values[2], &entry) ||
        (values[1] && parse_timeout(values[1], NEGATIVE_AS_LOCK, &entry.timeout)))
        return NULL;
    entry.rules |= RULE_SCOPED;
    return hold_new(&entry);
}

static inline PyObject *groups_enter(Handle *self, Manner manner, FASTCALL)
{
    static const char *const names[] = {"g", "blocking", "timeout", "block", "barge", NULL};
    PyObject *values[5] = {NULL};
    uint64_t timeout = NEVER;
    Entry entry;
    if (LIKELY(nargs == 1 && !kwnames))
        values[0] = args[0];
    else if (parse_arguments("acquire", names, 1, args, nargs, kwnames, values) ||
             parse_blocking(values[1], values[3], values[2], &timeout))
        return NULL;
    return group_entry(self, values[0], values[4], &entry) ? NULL : entry_acquire(&entry, timeout, manner, NULL);
}

static PyObject *groups_acquire(Handle *self, FASTCALL) { return groups_enter(self, AS_CALL, args, nargs, kwnames); }
static PyObject *groups_acquire_async(Handle *self, FASTCALL) { return groups_enter(self, AS_TASK_CALL, args, nargs, kwnames); }

static PyObject *groups_release(Handle *self, FASTCALL)
{
    static const char *const names[] = {"g", NULL};
    PyObject *group = NULL;
    Entry entry;
    if (parse_arguments("release", names, 1, args, nargs, kwnames, &group) || group_entry(self, group, NULL, &entry))
        return NULL;
    return entry_release(&entry);
}

#define GROUP_SIGNATURE "($self, /, g, blocking=True, timeout=None, block=..., barge=False)\n--\n\n"

PyTypeObject GroupsType = {
    TYPE("Groups"),
    .tp_base = &GatedType,
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_methods = (PyMethodDef[]){
        FAST_METHOD("group", groups_group,
                    "group($self, /, g, timeout=None, barge=False)\n--\n\nMembership of group `g`, an index or a label.\n\n"
                    HOLD_DOC "\n\n`barge=True` joins the group past any waiters if it is active: for a helper that a member waits for."),
        FAST_METHOD("acquire", groups_acquire, "acquire" GROUP_SIGNATURE "Wait to enter group `g`.\n\n" ACQUIRE_DOC),
        FAST_METHOD("acquire_async", groups_acquire_async, "acquire_async" GROUP_SIGNATURE ASYNC_DOC),
        FAST_METHOD("release", groups_release,
                    "release($self, /, g)\n--\n\nLeave group `g`. Any thread of the holding process may call this."),
        {NULL}},
};

/* ReadWrite */

static Entry side(Handle *self, uint32_t want) { return (Entry){self, want, RULE_NESTS | RULE_OWNED, 0, NEVER}; }

#define SIDE_METHODS(name, want) \
    static PyObject *name##_lock(Handle *self, FASTCALL) { return hold(#name "_lock", side(self, want), args, nargs, kwnames); } \
    static PyObject *name##_acquire(Handle *self, FASTCALL) \
    { Entry entry = side(self, want); return acquire(&entry, AS_CALL, args, nargs, kwnames); } \
    static PyObject *name##_acquire_async(Handle *self, FASTCALL) \
    { Entry entry = side(self, want); return acquire(&entry, AS_TASK_CALL, args, nargs, kwnames); } \
    static PyObject *name##_release(Handle *self, PyObject *Py_UNUSED(unused)) \
    { Entry entry = side(self, want); return entry_release(&entry); }

#define SIDE_TABLE(name, what) \
    FAST_METHOD(#name "_lock", name##_lock, #name "_lock($self, /, timeout=None)\n--\n\nThe lock, " what ".\n\n" HOLD_DOC), \
    FAST_METHOD("acquire_" #name, name##_acquire, "acquire_" #name ACQUIRE_SIGNATURE "Wait for the lock, " what ".\n\n" ACQUIRE_DOC), \
    FAST_METHOD("acquire_" #name "_async", name##_acquire_async, "acquire_" #name "_async" ACQUIRE_SIGNATURE ASYNC_DOC), \
    METHOD("release_" #name, name##_release, METH_NOARGS, "release_" #name "($self, /)\n--\n\nUndo the caller's acquire_" #name "().")

SIDE_METHODS(read, READ)
SIDE_METHODS(write, WRITE)

PyTypeObject ReadWriteType = {
    TYPE("ReadWrite"),
    .tp_base = &GatedType,
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_methods = (PyMethodDef[]){SIDE_TABLE(read, "shared with other readers"), SIDE_TABLE(write, "alone"), {NULL}},
};
