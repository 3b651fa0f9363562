/* `with` and `async with`, in a way that an interrupt cannot come between.
 *
 * The interpreter looks __exit__ up just before it calls __enter__, and keeps it until the block ends.
 * So each statement gets an __exit__ of its own, which __enter__ tells what it took. Some versions
 * skip the call of __exit__ on an interrupt; they still drop it, and that releases.
 */
#include "binding.h"

#define POOL_SIZE 16

/* The descriptor behind each of the four special methods. */
typedef struct {
    PyObject_HEAD
    PyTypeObject *owner;
    vectorcallfunc call;
    bool exits;
    /* Only in a copy: where it was looked up, and the __exit__ of the permit that was entered next. */
    uint64_t state_id, context_version;
    Statement *statement;
} Binder;

static Binder *newest_copy;
static Statement *pool[POOL_SIZE];
static int pooled;

static inline Statement *statement_new(Enterable *subject, vectorcallfunc call)
{
    Statement *statement = LIKELY(pooled) ? pool[--pooled] : PyObject_New(Statement, &StatementType);
    if (UNLIKELY(!statement))
        return NULL;
    Py_SET_REFCNT(statement, 1);
    statement->call = call;
    statement->subject = (Enterable *)Py_NewRef(subject);
    statement->claim = NULL;
    statement->forks = process.forks;
    return statement;
}

static inline bool release_own_hold(Statement *statement)
{
    Claim *claim = statement->claim;
    const Entry *entry = &statement->subject->entry;
    statement->claim = NULL;
    if (UNLIKELY(!claim || claim->serial != statement->serial || claim->forks != process.forks ||
                 !claim_has(claim, entry->want)))
        return false;
    entry_release_claim(claim, entry);
    return true;
}

/* The block was left by an exception, with no call of __exit__. */
static void release_on_drop(Statement *statement)
{
    Entry owned = statement->subject->entry;
    if (release_own_hold(statement) || statement->forks != process.forks)
        return;
    /* After a condition's wait the hold is a new one. Nobody else's is ever released from here. */
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    const Owner *owner = owner_now();
    owned.rules |= RULE_OWNED;
    Claim *claim = owner && owned.handle->attachment ? entry_find_claim(owned.handle->attachment, &owned, owner) : NULL;
    if (claim)
        entry_release_claim(claim, &owned);
    PyErr_Restore(type, value, traceback);
}

static void statement_dealloc(Statement *statement)
{
    Enterable *subject = statement->subject;
    if (UNLIKELY(statement->claim) && PyErr_Occurred())
        release_on_drop(statement);
    if (UNLIKELY(subject->pending == statement))
        subject->pending = NULL;
    if (LIKELY(pooled < POOL_SIZE))
        pool[pooled++] = statement;
    else
        PyObject_Free(statement);
    Py_DECREF(subject);
}

/* Before 3.15 an ExitStack looks __exit__ up on the class, just before it enters. Permits differ, so
 * it too must give back the very one that it took. */
OUT_OF_LINE static Statement *exit_for_stack(Enterable *subject, const PyThreadState *state)
{
    Binder *copy = newest_copy;
    newest_copy = NULL;
    if (copy->state_id != state->id || copy->context_version != state->context_ver ||
        state_group(subject->entry.want) != GROUP_PERMIT)
        return NULL;
    return copy->statement = statement_new(subject, copy->call);
}

static inline PyObject *enter(Enterable *subject, Manner manner)
{
    Statement *exit = subject->pending;
    PyThreadState *state = PyThreadState_Get();
    subject->pending = NULL;
    /* A subclass's __enter__, or a tracer, lets other threads and tasks in after the look-up. */
    if (exit && UNLIKELY(exit->state_id != state->id || exit->context_version != state->context_ver))
        exit = NULL;
    if (UNLIKELY(!exit && newest_copy) && !(exit = exit_for_stack(subject, state)) && PyErr_Occurred())
        return NULL;
    Py_XINCREF(exit);
    PyObject *value = entry_acquire(&subject->entry, subject->entry.timeout, manner, exit);
    Py_XDECREF(exit);
    return value;
}

/* For a block that does not know its own hold, or whose hold was released and taken anew. */
OUT_OF_LINE static PyObject *exit_by_owner(Enterable *subject, bool knew_its_hold)
{
    const Entry *entry = &subject->entry;
    const Owner *owner = owner_now();
    Attachment *attachment = entry->handle->attachment;
    if (!owner)
        return NULL;
    if (attachment && attachment->forfeited_by == owner->thread_id) {
        Entry owned = {.want = entry->want, .rules = RULE_OWNED};
        bool holds = entry_find_claim(attachment, &owned, owner); /* then it was forfeited outside any block */
        if (holds || !--attachment->forfeited)
            attachment->forfeited_by = 0;
        if (!holds)
            Py_RETURN_NONE;
    }
    if (attachment && attachment->forked_holding && !entry_find_claim(attachment, entry, owner))
        Py_RETURN_NONE;
    return state_group(entry->want) == GROUP_PERMIT ? entry_release_permit(entry, !knew_its_hold) : entry_release(entry);
}

static inline PyObject *leave(Statement *statement)
{
    bool knew_its_hold = statement->claim;
    if (LIKELY(release_own_hold(statement)) || statement->forks != process.forks)
        Py_RETURN_NONE;
    return exit_by_owner(statement->subject, knew_its_hold);
}

#define VECTORCALL(name) \
    static PyObject *name(PyObject *self, PyObject *const *Py_UNUSED(args), size_t Py_UNUSED(nargs), \
                          PyObject *Py_UNUSED(kwnames))

#if PY_VERSION_HEX >= 0x030E0000
PyObject *statement_enter(Enterable *subject, PyObject *Py_UNUSED(unused)) { return enter(subject, AS_BLOCK); }
#define call_enter NULL
#else
VECTORCALL(call_enter) { return enter(((Statement *)self)->subject, AS_BLOCK); }
#endif
VECTORCALL(call_aenter) { return enter(((Statement *)self)->subject, AS_TASK_BLOCK); }
VECTORCALL(call_exit) { return leave((Statement *)self); }
VECTORCALL(call_aexit) { return ready_new(leave((Statement *)self)); }

PyTypeObject StatementType = {
    TYPE("Statement"),
    .tp_basicsize = sizeof(Statement),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_vectorcall_offset = offsetof(Statement, call),
    .tp_call = PyVectorcall_Call,
    .tp_dealloc = (destructor)statement_dealloc,
};

static inline Statement *bind(Binder *binder, PyObject *subject)
{
    /* Remembering the last class saves a walk through its bases. */
    static PyTypeObject *known_class, *known_owner;
    static unsigned known_version;
    PyTypeObject *class = Py_TYPE(subject);
    if (UNLIKELY(class != binder->owner &&
                 (class != known_class || class->tp_version_tag != known_version || binder->owner != known_owner))) {
        if (!PyType_IsSubtype(class, binder->owner))
            return (Statement *)PyErr_Format(PyExc_TypeError, "%R is not a %s", subject, binder->owner->tp_name);
        known_class = class->tp_version_tag ? class : NULL;
        known_version = class->tp_version_tag;
        known_owner = binder->owner;
    }
    return statement_new((Enterable *)subject, binder->call);
}

static Binder *binder_new(PyTypeObject *owner, vectorcallfunc call, bool exits)
{
    Binder *binder = (Binder *)PyType_GenericAlloc(&BinderType, 0);
    if (binder) {
        binder->owner = owner;
        binder->call = call;
        binder->exits = exits;
    }
    return binder;
}

static void binder_dealloc(Binder *binder)
{
    if (newest_copy == binder)
        newest_copy = NULL;
    if (binder->statement) {
        binder->statement->claim = NULL; /* a stack that is dropped unclosed keeps what it holds */
        Py_DECREF(binder->statement);
    }
    PyObject_Free(binder);
}

static PyObject *look_up_on_class(Binder *binder)
{
    if (!binder->exits)
        return Py_NewRef(binder);
    Binder *copy = newest_copy = binder_new(binder->owner, binder->call, true);
    if (copy) {
        PyThreadState *state = PyThreadState_Get();
        copy->state_id = state->id;
        copy->context_version = state->context_ver;
    }
    return (PyObject *)copy;
}

static PyObject *binder_get(Binder *binder, PyObject *subject, PyObject *Py_UNUSED(type))
{
    if (UNLIKELY(!subject))
        return look_up_on_class(binder);
    Statement *statement = bind(binder, subject);
    if (binder->exits && LIKELY(statement)) {
        PyThreadState *state = PyThreadState_Get();
        statement->state_id = state->id;
        statement->context_version = state->context_ver;
        statement->subject->pending = statement;
    }
    return (PyObject *)statement;
}

/* As ExitStack does it: type(lock).__exit__(lock, ...). */
static PyObject *binder_call(Binder *binder, PyObject *args, PyObject *Py_UNUSED(kwargs))
{
    PyObject *subject = PyTuple_GetItem(args, 0);
    PyObject *bound = (PyObject *)binder->statement;
    if (bound && (PyObject *)binder->statement->subject == subject)
        binder->statement = NULL;
    else
        bound = subject ? (PyObject *)bind(binder, subject) : NULL;
    PyObject *result = bound ? binder->call(bound, NULL, 0, NULL) : NULL;
    Py_XDECREF(bound);
    return result;
}

PyTypeObject BinderType = {
    TYPE("Binder"),
    .tp_basicsize = sizeof(Binder),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_descr_get = (descrgetfunc)binder_get,
    .tp_call = (ternaryfunc)binder_call,
    .tp_dealloc = (destructor)binder_dealloc,
};

static int install(PyTypeObject *type, const char *name, vectorcallfunc call, bool exits)
{
    if (!call)
        return 0;
    Binder *binder = binder_new(type, call, exits);
    if (!binder)
        return -1;
    int result = PyDict_SetItemString(type->tp_dict, name, (PyObject *)binder);
    Py_DECREF(binder);
    PyType_Modified(type);
    return result;
}

int statement_install(PyTypeObject *type)
{
    return install(type, "__enter__", call_enter, false) || install(type, "__exit__", call_exit, true) ||
                   install(type, "__aenter__", call_aenter, false) || install(type, "__aexit__", call_aexit, true)
               ? -1
               : 0;
}

/* An awaitable whose value is already there. */
typedef struct {
    PyObject_HEAD
    PyObject *value;
} Ready;

/* Takes the reference, and passes NULL on. */
PyObject *ready_new(PyObject *value)
{
    Ready *ready = value ? PyObject_New(Ready, &ReadyType) : NULL;
    if (ready)
        ready->value = value;
    else
        Py_XDECREF(value);
    return (PyObject *)ready;
}

static PySendResult ready_send(Ready *ready, PyObject *Py_UNUSED(sent), PyObject **result)
{
    *result = Py_NewRef(ready->value);
    return PYGEN_RETURN;
}

static PyObject *ready_next(Ready *ready)
{
    PyObject *stop = ready->value == Py_None ? NULL : PyObject_CallOneArg(PyExc_StopIteration, ready->value);
    if (stop)
        PyErr_SetObject(PyExc_StopIteration, stop);
    Py_XDECREF(stop);
    return NULL;
}

static void ready_dealloc(Ready *ready)
{
    Py_DECREF(ready->value);
    PyObject_Free(ready);
}

PyTypeObject ReadyType = {
    TYPE("Ready"),
    .tp_basicsize = sizeof(Ready),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_dealloc = (destructor)ready_dealloc,
    .tp_as_async = &(PyAsyncMethods){.am_await = PyObject_SelfIter, .am_send = (sendfunc)ready_send},
    .tp_iter = PyObject_SelfIter,
    .tp_iternext = (iternextfunc)ready_next,
};
