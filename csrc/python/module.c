/* Puts the native types into the Python module that loads the core. */
#include "binding.h"

/* The interpreter's fast path for a C method applies only to instances of exactly the class that the
 * method belongs to, so each subclass gets its own copy of those that it inherits. */
static PyObject *specialise(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyTypeObject *class;
    if (!PyArg_ParseTuple(args, "O!", &PyType_Type, &class))
        return NULL;
    for (Py_ssize_t index = 0; index < PyTuple_GET_SIZE(class->tp_mro); index++) {
        PyTypeObject *base = (PyTypeObject *)PyTuple_GET_ITEM(class->tp_mro, index);
        if (base == &HandleType || base == &GatedType || !PyType_IsSubtype(base, &HandleType))
            continue;
        for (PyMethodDef *method = base->tp_methods; method && method->ml_name; method++) {
            PyObject *found = PyObject_GetAttrString((PyObject *)class, method->ml_name);
            if (!found)
                return NULL;
            bool inherited = Py_IS_TYPE(found, &PyMethodDescr_Type) && ((PyMethodDescrObject *)found)->d_method == method;
            Py_DECREF(found);
            PyObject *copy = inherited ? PyDescr_NewMethod(class, method) : NULL;
            int failed = inherited && (!copy || PyObject_SetAttrString((PyObject *)class, method->ml_name, copy));
            Py_XDECREF(copy);
            if (failed)
                return NULL;
        }
    }
    Py_RETURN_NONE;
}

static int install(PyObject *module)
{
    static PyMethodDef functions[] = {METHOD("specialise", specialise, METH_VARARGS, NULL), {NULL}};
    static bool started;
    PyTypeObject *hidden[] = {&StatementType, &BinderType, &ReadyType};
    PyTypeObject *shown[] = {&AttachmentType, &HandleType, &GatedType, &MutexType, &PermitsType, &GroupsType, &ReadWriteType,
                             &HoldType, &RecordsType, &LogType, &ErrandType, &WaitType, &ScopeType, &WindowType, &ShareType};
    for (size_t index = 0; index < Py_ARRAY_LENGTH(hidden); index++)
        if (PyType_Ready(hidden[index]))
            return -1;
    for (size_t index = 0; index < Py_ARRAY_LENGTH(shown); index++)
        if (PyModule_AddType(module, shown[index]))
            return -1;
    if (!started && (attachments_start() || statement_install(&MutexType) || statement_install(&HoldType)))
        return -1;
    started = true;
    return PyModule_AddFunctions(module, functions) || PyModule_AddFunctions(module, attachment_functions) ||
                   PyModule_AddFunctions(module, signal_functions)
               ? -1
               : 0;
}

/* Called through cffi, which has let go of the GIL. */
int install_types(uintptr_t module)
{
    PyGILState_STATE state = PyGILState_Ensure();
    int result = install((PyObject *)module);
    if (result)
        PyErr_WriteUnraisable((PyObject *)module);
    PyGILState_Release(state);
    return result;
}
