/* The process's one attachment to each segment. Opening and closing are single calls under the GIL,
 * so no thread, fork, signal handler or collection sees half of one. */
#include "binding.h"

#include <pthread.h>
#include <structmember.h>

Attachment *attachments;
static PyObject *by_file; /* file name to address, which keeps no attachment alive */

PyObject *raise_errno(PyObject *name, int result)
{
    PyObject *errors = PyImport_ImportModule("shmlock.errors");
    PyObject *error = errors ? PyObject_CallMethod(errors, "from_errno", "iO", -result, name) : NULL;
    if (error)
        PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    Py_XDECREF(error);
    Py_XDECREF(errors);
    return NULL;
}

/* No Python here: the interpreter has not yet been told of the fork. */
static void start_child(void)
{
    shares_start_child();
    owner_forget_in_child();
    for (Attachment *attachment = attachments; attachment; attachment = attachment->next) {
        for (Claim *claim = attachment->held; claim; claim = claim->next) {
            attachment->inherited++;
            attachment->forked_holding = true;
        }
        attachment->inherited += attachment->in_transit;
        attachment->in_transit = false;
        attachment->held = attachment->spare = NULL;
        attachment->spare_count = 0;
    }
}

int attachments_start(void)
{
    if (!(by_file = PyDict_New()))
        return -1;
    lifetime_start();
    pthread_atfork(NULL, NULL, start_child);
    Py_AtExit(segments_leave_at_exit);
    return 0;
}

static void attachment_dealloc(Attachment *self)
{
    if (self->file) {
        PyObject *type, *value, *traceback;
        PyErr_Fetch(&type, &value, &traceback);
        if (self->segment.header)
            PyDict_DelItem(by_file, self->file);
        PyErr_Restore(type, value, traceback);
        *(self->previous ? &self->previous->next : &attachments) = self->next;
        if (self->next)
            self->next->previous = self->previous;
        for (Claim *claim; (claim = self->spare); claim_retire(claim))
            self->spare = claim->next;
        segment_leave(&self->segment);
    }
    Py_XDECREF(self->file);
    Py_XDECREF(self->name);
    PyObject_Free(self);
}

static PyObject *find(PyObject *Py_UNUSED(module), PyObject *file)
{
    PyObject *address = PyDict_GetItemWithError(by_file, file);
    return address ? Py_NewRef(PyLong_AsVoidPtr(address)) : PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

/* Creates from `recipe`, or else joins through `fd`. None means try again. */
static PyObject *attach(PyObject *name, PyObject *file, const Recipe *recipe, int fd)
{
    const char *file_text = PyUnicode_AsUTF8(file);
    Attachment *self = file_text && !PyDict_Contains(by_file, file) ? (Attachment *)PyType_GenericAlloc(&AttachmentType, 0) : NULL;
    if (!self) {
        if (!recipe)
            close(fd);
        return PyErr_Occurred() ? NULL : find(NULL, file);
    }
    self->name = Py_NewRef(name);
    int result = recipe ? segment_create(&self->segment, file_text, recipe) : segment_join(&self->segment, file_text, fd);
    if (result) {
        Py_DECREF(self);
        return result == -EAGAIN ? Py_NewRef(Py_None) : raise_errno(name, result);
    }
    self->file = Py_NewRef(file);
    if ((self->next = attachments))
        attachments->previous = self;
    attachments = self;
    PyObject *address = PyLong_FromVoidPtr(self);
    if (!address || PyDict_SetItem(by_file, file, address))
        Py_CLEAR(self);
    Py_XDECREF(address);
    return (PyObject *)self;
}

static PyObject *create(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *name, *file;
    Recipe recipe = {0};
    Py_ssize_t name_size, spec_size;
    unsigned long long size, max_bytes;
    int is_private;
    if (!PyArg_ParseTuple(args, "UUy#pIKKy#II", &name, &file, &recipe.name, &name_size, &is_private,
                          &recipe.identity.kind, &size, &max_bytes, &recipe.spec, &spec_size, &recipe.mode, &recipe.gid))
        return NULL;
    recipe.identity.is_private = (uint32_t)is_private;
    recipe.identity.name_size = (uint32_t)LESSER(name_size, MAX_NAME + 1);
    recipe.identity.spec_size = (uint32_t)LESSER(spec_size, MAX_SPEC + 1);
    recipe.identity.size = size;
    recipe.identity.max_bytes = max_bytes;
    return attach(name, file, &recipe, -1);
}

static PyObject *join(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *name, *file;
    int fd;
    return PyArg_ParseTuple(args, "UUi", &name, &file, &fd) ? attach(name, file, NULL, fd) : NULL;
}

/* May drop the last reference. */
void attachment_settle_transit(Attachment *self)
{
    if (self->in_transit && !LOAD(self->segment.header->in_transit)) {
        self->in_transit = false;
        Py_DECREF(self);
    }
}

static PyObject *settle_transit(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    bool some_left = false;
    for (Attachment *attachment = attachments, *next; attachment; attachment = next) {
        next = attachment->next;
        some_left |= attachment->in_transit && LOAD(attachment->segment.header->in_transit);
        attachment_settle_transit(attachment);
    }
    return PyBool_FromLong(some_left);
}

static PyObject *leave_all(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    segments_leave_all();
    PyDict_Clear(by_file);
    for (Attachment *attachment = attachments; attachment; attachment = attachment->next) {
        attachment->held = attachment->spare = NULL;
        attachment->in_transit = false;
    }
    process.forks++; /* whatever was held or awaited is now as foreign as a parent's */
    Py_RETURN_NONE;
}

static PyObject *attachment_send(Attachment *self, PyObject *Py_UNUSED(unused))
{
    ADD(self->segment.header->in_transit, 1);
    if (!self->in_transit)
        Py_INCREF(self);
    self->in_transit = true;
    return PyLong_FromUnsignedLong((uint32_t)ADD(self->segment.header->pickles, 1));
}

static PyObject *attachment_receive(Attachment *self, PyObject *number)
{
    Header *header = self->segment.header;
    uint32_t serial = (uint32_t)PyLong_AsUnsignedLongMask(number);
    if (PyErr_Occurred())
        return NULL;
    if (SWAP(header->loaded[serial % Py_ARRAY_LENGTH(header->loaded)], serial) != serial)
        for (uint64_t count; (count = LOAD(header->in_transit)) && !CAS(header->in_transit, count, count - 1);)
            continue;
    attachment_settle_transit(self);
    Py_RETURN_NONE;
}

static PyObject *attachment_spec(Attachment *self, void *Py_UNUSED(closure))
{
    return PyBytes_FromStringAndSize((const char *)(self->segment.header + 1), self->segment.identity.spec_size);
}

static PyObject *attachment_fileno(Attachment *self, PyObject *Py_UNUSED(unused))
{
    int fd = segment_descriptor(&self->segment);
    return fd < 0 ? raise_errno(self->name, fd) : PyLong_FromLong(fd);
}

PyMethodDef attachment_functions[] = {
    METHOD("find", find, METH_O, "This process's attachment to a file, if it has one."),
    METHOD("create", create, METH_VARARGS, "Build and publish a segment. None if the name was taken meanwhile."),
    METHOD("join", join, METH_VARARGS, "Attach through a descriptor, and take it over. None means try again."),
    METHOD("settle_transit", settle_transit, METH_NOARGS, "Let go of what was kept for pickles that are now loaded."),
    METHOD("leave_all", leave_all, METH_NOARGS, "Detach from everything. For the only thread, before os._exit."),
    {NULL},
};

#define IDENTITY(field) offsetof(Attachment, segment.identity.field)

PyTypeObject AttachmentType = {
    TYPE("Attachment"),
    .tp_basicsize = sizeof(Attachment),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_dealloc = (destructor)attachment_dealloc,
    .tp_methods = (PyMethodDef[]){
        METHOD("send", attachment_send, METH_NOARGS, "Stay attached until the pickle with this serial is loaded."),
        METHOD("receive", attachment_receive, METH_O, "Say that the pickle with this serial is loaded."),
        METHOD("fileno", attachment_fileno, METH_NOARGS, "A descriptor of the segment, not to be closed."),
        {NULL}},
    .tp_members = (PyMemberDef[]){
        {"name", T_OBJECT, offsetof(Attachment, name), READONLY, NULL},
        {"file", T_OBJECT, offsetof(Attachment, file), READONLY, NULL},
        {"kind", T_UINT, IDENTITY(kind), READONLY, NULL},
        {"size", T_ULONGLONG, IDENTITY(size), READONLY, NULL},
        {"max_bytes", T_ULONGLONG, IDENTITY(max_bytes), READONLY, NULL},
        {NULL}},
    .tp_getset = (PyGetSetDef[]){{"spec", (getter)attachment_spec, NULL, NULL, NULL}, {NULL}},
};
