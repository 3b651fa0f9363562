/* What group(), hold(), read_lock() and write_lock() return: an Entry, reusable and thread-safe. */
#include "binding.h"

#include <structmember.h>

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

static PyObject *hold_for_job(Enterable *hold, PyObject *Py_UNUSED(unused))
{
    Entry entry = hold->entry;
    entry.rules |= RULE_FOR_JOB;
    return hold_new(&entry);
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
        METHOD("_for_job", hold_for_job, METH_NOARGS, NULL),
        METHOD("_share", share_new, METH_O, NULL),
        {NULL}},
    .tp_members = (PyMemberDef[]){
        {"_handle", T_OBJECT, offsetof(Enterable, entry.handle), READONLY, NULL},
        {"_want", T_UINT, offsetof(Enterable, entry.want), READONLY, NULL},
        {NULL}},
    .tp_getset = (PyGetSetDef[]){{"timeout", (getter)hold_timeout, NULL, "Seconds, or None.", NULL}, {NULL}},
};
