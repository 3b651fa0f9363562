/* What group(), hold(), read_lock() and write_lock() return: an Entry, reusable and thread-safe. */
#include "binding.h"

#include <fcntl.h>
#include <structmember.h>
#include <unistd.h>

#define LOWEST_TOKEN 32 /* scripts redirect 0 to 9 as they please */

static Enterable *spare;

PyObject *hold_new(const Entry *entry)
{
    Enterable *hold = spare;
    if (LIKELY(hold)) {
        spare = NULL;
        Py_SET_REFCNT(hold, 1);
    } else if (!(hold = PyObject_GC_New(Enterable, &HoldType))) {
        return NULL;
    }
    hold->entry = *entry;
    hold->pending = NULL;
    Py_INCREF(entry->handle);
    PyObject_GC_Track(hold);
    return (PyObject *)hold;
}

static void hold_dealloc(Enterable *hold)
{
    Handle *handle = hold->entry.handle;
    PyObject_GC_UnTrack(hold);
    if (LIKELY(!spare))
        spare = hold;
    else
        PyObject_GC_Del(hold);
    Py_DECREF(handle);
}

static int hold_traverse(Enterable *hold, visitproc visit, void *arg)
{
    Py_VISIT(hold->entry.handle);
    return 0;
}

static PyObject *hold_call(Enterable *hold, PyObject *args, PyObject *kwargs)
{
    PyObject *function;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "O:decorate", (char *[]){"", NULL}, &function))
        return NULL;
    return PyObject_CallMethod((PyObject *)hold->entry.handle, "_decorate", "OO", hold, function);
}

static PyObject *hold_timeout(Enterable *hold, void *Py_UNUSED(closure))
{
    uint64_t timeout = hold->entry.timeout;
    return timeout == NEVER ? Py_NewRef(Py_None) : PyFloat_FromDouble((double)(timeout - !!timeout) / (double)SECOND);
}

static PyObject *hold_reduce(Enterable *hold, PyObject *Py_UNUSED(unused))
{
    const Entry *entry = &hold->entry;
    return Py_BuildValue("N(OIINI)", PyObject_GetAttrString((PyObject *)&HandleType, "_hold_at"), entry->handle,
                         entry->want, entry->rules, hold_timeout(hold, NULL), entry->sponsor);
}

static PyObject *hold_sponsored(Enterable *hold, PyObject *pid)
{
    Entry entry = hold->entry;
    entry.sponsor = pid == Py_None ? SPONSOR_ANYONE : entry.sponsor | (uint32_t)PyLong_AsUnsignedLong(pid);
    return PyErr_Occurred() ? NULL : hold_new(&entry);
}

static Claim *own_claim(Enterable *hold)
{
    const Owner *owner = owner_now();
    Attachment *attachment = owner ? handle_attachment(hold->entry.handle) : NULL;
    Claim *claim = attachment ? entry_find_claim(attachment, &hold->entry, owner) : NULL;
    if (attachment && !claim)
        handle_fail(hold->entry.handle, "not held", hold->entry.want);
    return claim;
}

static int keep_copy(PyObject *tokens, int fd)
{
    int copy = fcntl(fd, F_DUPFD_CLOEXEC, LOWEST_TOKEN);
    if (copy < 0)
        return -errno;
    PyObject *number = PyLong_FromLong(copy);
    int result = !number || PyList_Append(tokens, number) ? -ENOMEM : 0;
    Py_XDECREF(number);
    if (result) {
        PyErr_Clear();
        close(copy);
    }
    return result;
}

/* The tokens go into the caller's list, since an interrupt could lose a result. */
static PyObject *hold_lend(Enterable *hold, PyObject *tokens)
{
    Claim *claim = own_claim(hold);
    if (!claim)
        return NULL;
    int fd = loan_token(claim), tripwire = claim->attachment->segment.tripwire_fd;
    if (fd < 0)
        return raise_errno(claim->attachment->name, fd);
    int result = keep_copy(tokens, fd);
    close(fd);
    if (result || (tripwire >= 0 && (result = keep_copy(tokens, tripwire))))
        return raise_errno(claim->attachment->name, result);
    Py_RETURN_NONE;
}

static PyObject *hold_name_job(Enterable *hold, PyObject *number)
{
    uint32_t pid = (uint32_t)PyLong_AsUnsignedLong(number);
    Claim *claim = PyErr_Occurred() ? NULL : own_claim(hold);
    if (!claim)
        return NULL;
    loan_name_job(claim, pid);
    Py_RETURN_NONE;
}

/* One call, so that no interrupt leaves a token open. */
static PyObject *hold_take_back(Enterable *hold, PyObject *args)
{
    PyObject *tokens;
    int job_died;
    if (!PyArg_ParseTuple(args, "O!p", &PyList_Type, &tokens, &job_died))
        return NULL;
    Claim *claim = own_claim(hold);
    for (Py_ssize_t index = 0; index < PyList_GET_SIZE(tokens); index++) {
        int fd = (int)PyLong_AsLong(PyList_GET_ITEM(tokens, index));
        if (claim && !index && !job_died) /* what a finished job left running has no share in the hold */
            life_revoke(fd);
        close(fd);
    }
    return !claim || loan_end_job(claim, hold->entry.handle, job_died) < 0 ? NULL : Py_NewRef(Py_None);
}

PyTypeObject HoldType = {
    TYPE("Hold"),
    .tp_doc = "A way into a lock, for `with`, `async with` or decorating. It can be reused, shared and pickled.",
    .tp_basicsize = sizeof(Enterable),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_traverse = (traverseproc)hold_traverse,
    .tp_dealloc = (destructor)hold_dealloc,
    .tp_call = (ternaryfunc)hold_call,
    .tp_methods = (PyMethodDef[]){
        ENTER_METHOD
        METHOD("__reduce__", hold_reduce, METH_NOARGS, NULL),
        METHOD("__class_getitem__", Py_GenericAlias, METH_O | METH_CLASS, NULL),
        METHOD("_sponsored", hold_sponsored, METH_O, NULL),
        METHOD("_lend", hold_lend, METH_O, NULL),
        METHOD("_name_job", hold_name_job, METH_O, NULL),
        METHOD("_take_back", hold_take_back, METH_VARARGS, NULL),
        {NULL}},
    .tp_members = (PyMemberDef[]){
        {"_handle", T_OBJECT, offsetof(Enterable, entry.handle), READONLY, NULL},
        {"_want", T_UINT, offsetof(Enterable, entry.want), READONLY, NULL},
        {NULL}},
    .tp_getset = (PyGetSetDef[]){{"timeout", (getter)hold_timeout, NULL, "Seconds, or None.", NULL}, {NULL}},
};
