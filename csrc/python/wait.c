/* One wait, of any kind, for a thread or for a task. Dropping it leaves no trace in the segment. */
#include "binding.h"

#include <structmember.h>

#define FIRST_DEADLOCK_CHECK (400 * MILLISECOND)
#define DEADLOCK_CHECK_INTERVAL (700 * MILLISECOND)
#define NEWCOMER_TRIES 3

Wait *wait_new(Handle *handle, const Plan *plan, uint64_t timeout, bool is_async)
{
    Wait *wait = (Wait *)PyType_GenericAlloc(&WaitType, 0); /* first, since it may run the collector */
    const Owner *owner = wait ? owner_now() : NULL;
    Attachment *attachment = owner ? handle_attachment(handle) : NULL;
    if (!attachment) {
        Py_XDECREF(wait);
        return NULL;
    }
    wait->plan = plan;
    wait->handle = (Handle *)Py_NewRef(handle);
    wait->attachment = (Attachment *)Py_NewRef(attachment);
    wait->owner = *owner;
    Py_XINCREF(owner->task);
    wait->forks = process.forks;
    wait->timeout = timeout;
    wait->is_async = is_async;
    return wait;
}

/* The caller has set the waiter up, all but its seat. */
static int start(Wait *wait)
{
    const Owner *running = wait->is_async ? owner_now() : &wait->owner;
    if (!running || (!wait->claim && !(wait->claim = claim_take(wait->attachment))))
        return -1;
    wait->started = true;
    wait->may_end = wait->timeout != NEVER || !same_owner(running, &wait->owner);
    wait->deadline = deadline_after(wait->timeout);
    wait->waiter.seat = wait->claim->seat;
    seat_sign(wait->claim->seat, &wait->owner,
              (wait->may_end ? FLAG_MAY_END : 0) | (wait->is_async ? FLAG_ASYNC : 0) |
                  (wait->waiter.sponsor ? FLAG_BARGES : 0));
    return 0;
}

void wait_end(Wait *wait)
{
    if (wait->claim && wait->forks == process.forks) {
        park_leave(&wait->waiter, false);
        claim_drop(wait->claim);
    }
    wait->claim = NULL;
}

int wait_result(Wait *wait, PyObject *result)
{
    wait->result = result;
    return result ? 1 : -1;
}

int wait_succeed(Wait *wait) { return wait_result(wait, Py_NewRef(Py_True)); }
int wait_give_up(Wait *wait) { return wait_result(wait, Py_NewRef(Py_False)); }

static bool has_expired(const Wait *wait) { return wait->deadline != NEVER && clock_now() >= wait->deadline; }

static int expire(Wait *wait)
{
    if (state_line(wait->waiter.want) == LINE_CONDITION) /* leaves the line by its own rules */
        return wait->plan->expire(wait);
    park_leave(&wait->waiter, false);
    int outcome = park_try(&wait->waiter, true) ? wait->plan->conclude(wait) : 0;
    return outcome ? outcome : wait->plan->expire(wait);
}

/* All that comes before the first sleep. */
static int approach(Wait *wait)
{
    Waiter *waiter = &wait->waiter;
    bool may_spin = !wait->is_async && wait->timeout && !wait->handle->never_spins;
    int outcome = wait->plan->begin ? wait->plan->begin(wait) : 0;
    for (int tries = 0; !outcome && tries < NEWCOMER_TRIES; tries++) {
        if (!(may_spin ? park_spin(waiter) : park_try(waiter, false)))
            break;
        outcome = wait->plan->conclude(wait);
    }
    if (!outcome && has_expired(wait))
        return expire(wait);
    if (!outcome && !waiter->ticket)
        park_enqueue(waiter);
    wait->check_at = waiter->since + FIRST_DEADLOCK_CHECK;
    return outcome;
}

/* Points every hold that this wait keeps stuck at the segment that it waits for, so that others can
 * follow the chain. False if there is none: then this wait closes no cycle. */
static bool signpost_holds(const Wait *wait)
{
    bool holds = false;
    for (Attachment *attachment = attachments; attachment; attachment = attachment->next)
        for (Claim *claim = attachment->held; claim; claim = claim->next)
            if (wait->is_async ? same_owner(&claim->owner, &wait->owner) : claim->owner.thread == wait->owner.thread) {
                memcpy(claim->seat->awaits, wait->attachment->segment.file, MAX_FILE_NAME);
                holds = true;
            }
    return holds;
}

/* Every cycle leaves a segment by a signpost. Without one, the look in Python and its imports are spared. */
static bool has_signposted_holder(Segment *segment)
{
    FOR_EACH_SEAT(seat, segment)
        if (state_phase(PEEK(seat->state)) == PHASE_IN && PEEK(seat->awaits[0]))
            return true;
    return false;
}

static int look_for_deadlock(Wait *wait)
{
    uint64_t now = clock_now();
    if (wait->may_end || state_line(wait->waiter.want) > LINE_SIDE_GATE || now < wait->check_at)
        return 0;
    wait->check_at = now + DEADLOCK_CHECK_INTERVAL;
    if (!signpost_holds(wait) || !has_signposted_holder(&wait->attachment->segment))
        return 0;
    Py_XSETREF(wait->suspicion,
               PyObject_CallMethod((PyObject *)wait->handle, "_look_for_deadlock", "OIO", wait->attachment,
                                   seat_index(&wait->attachment->segment, wait->claim->seat),
                                   wait->suspicion ? wait->suspicion : Py_None));
    return wait->suspicion ? 0 : -1;
}

static int check_not_forked(const Wait *wait)
{
    if (wait->forks == process.forks)
        return 0;
    handle_fail(wait->handle, "forked", 0);
    return -1;
}

static int after_look(Wait *wait, bool succeeded)
{
    /* The kernel reports a wake-up rather than a signal that came before it. A caller that is about to be
     * interrupted would lose the item. (A gate is entered by now, and is left again in entry.c.) */
    if (succeeded && state_line(wait->waiter.want) == LINE_GET && (PyErr_CheckSignals() || check_not_forked(wait)))
        return -1;
    int outcome = succeeded ? wait->plan->conclude(wait) : 0;
    if (outcome)
        return outcome;
    if (PyErr_CheckSignals() || check_not_forked(wait) || handle_report(wait->handle, wait->attachment) ||
        look_for_deadlock(wait) || check_not_forked(wait))
        return -1;
    if (!wait->handle->attachment)
        return wait_result(wait, handle_fail(wait->handle, "closed", 0));
    if (wait->waiter.met_damage)
        return wait_result(wait, raise_errno(wait->attachment->name, -EUCLEAN));
    if (has_expired(wait))
        return expire(wait);
    if (!wait->waiter.ticket)
        park_enqueue(&wait->waiter);
    return 0;
}

/* 1 with the result set, or -1. The seat is still the wait's. */
int wait_for(Wait *wait)
{
    int outcome = start(wait) ? -1 : approach(wait);
    /* A signal that came during the spin would not end the sleep. */
    if (!outcome && (PyErr_CheckSignals() || check_not_forked(wait)))
        return -1;
    while (!outcome) {
        bool succeeded;
        Py_BEGIN_ALLOW_THREADS
        succeeded = park_sleep(&wait->waiter, wait->deadline);
        Py_END_ALLOW_THREADS
        outcome = after_look(wait, succeeded);
    }
    return outcome;
}

static PyObject *as_coroutine(Wait *wait)
{
    static PyObject *complete;
    if (!complete) {
        PyObject *tasks = PyImport_ImportModule("shmlock.segment.tasks");
        complete = tasks ? PyObject_GetAttrString(tasks, "complete") : NULL;
        Py_XDECREF(tasks);
    }
    return complete ? PyObject_CallOneArg(complete, (PyObject *)wait) : NULL;
}

PyObject *wait_finish(Wait *wait)
{
    PyObject *result;
    if (wait->is_async) {
        result = as_coroutine(wait);
    } else {
        result = wait_for(wait) > 0 ? Py_NewRef(wait->result) : NULL;
        wait_end(wait);
    }
    Py_DECREF(wait);
    return result;
}

static int step(Wait *wait, uint64_t *nap)
{
    if (check_not_forked(wait))
        return -1;
    if (!wait->started)
        return start(wait) ? -1 : approach(wait);
    if (!wait->claim) {
        PyErr_SetString(PyExc_RuntimeError, "this wait has ended");
        return -1;
    }
    int outcome = wait->plan->begin ? wait->plan->begin(wait) : 0;
    if (outcome)
        return outcome;
    POKE(wait->claim->seat->doorbell, wait->waiter.doorbell);
    *nap = park_look(&wait->waiter);
    return after_look(wait, !*nap);
}

static PyObject *wait_step(Wait *wait, PyObject *doorbell)
{
    uint64_t nap = 0;
    wait->waiter.doorbell = PyLong_AsUnsignedLongLongMask(doorbell);
    int outcome = PyErr_Occurred() ? -1 : step(wait, &nap);
    if (outcome) {
        wait_end(wait);
        return outcome > 0 ? Py_NewRef(Py_None) : NULL;
    }
    uint64_t now = clock_now(), left = wait->deadline > now ? wait->deadline - now : 0;
    return PyFloat_FromDouble((double)LESSER(nap, left) / (double)SECOND);
}

static PyObject *wait_cancel(Wait *wait, PyObject *Py_UNUSED(unused))
{
    wait_end(wait);
    Py_RETURN_NONE;
}

static bool is_rung(const Wait *wait)
{
    return wait->claim && wait->forks == process.forks && LOAD(wait->claim->seat->bell) != BELL_ASLEEP;
}

static PyObject *wait_rung(Wait *wait, void *Py_UNUSED(closure)) { return PyBool_FromLong(is_rung(wait)); }

static PyObject *wait_values_of_rung(PyObject *Py_UNUSED(unused), PyObject *args)
{
    PyObject *by_wait, *wait, *value;
    PyObject *values = PyArg_ParseTuple(args, "O!", &PyDict_Type, &by_wait) ? PyList_New(0) : NULL;
    for (Py_ssize_t at = 0; values && PyDict_Next(by_wait, &at, &wait, &value);)
        if (Py_IS_TYPE(wait, &WaitType) && is_rung((Wait *)wait) && PyList_Append(values, value))
            Py_CLEAR(values);
    return values;
}

/* A cancelled task keeps its exception, whose frames keep the wait, which keeps the task. */
static int wait_traverse(Wait *wait, visitproc visit, void *arg)
{
    Py_VISIT(wait->owner.task);
    Py_VISIT(wait->handle);
    Py_VISIT(wait->result);
    return 0;
}

static void wait_dealloc(Wait *wait)
{
    PyObject_GC_UnTrack(wait);
    wait_end(wait);
    parcel_clear(&wait->parcel);
    Py_XDECREF(wait->errand);
    Py_XDECREF(wait->statement);
    Py_XDECREF(wait->result);
    Py_XDECREF(wait->suspicion);
    Py_XDECREF(wait->owner.task);
    Py_XDECREF(wait->handle);
    Py_XDECREF(wait->attachment);
    PyObject_GC_Del(wait);
}

PyTypeObject WaitType = {
    TYPE("Wait"),
    .tp_basicsize = sizeof(Wait),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_traverse = (traverseproc)wait_traverse,
    .tp_dealloc = (destructor)wait_dealloc,
    .tp_methods = (PyMethodDef[]){
        METHOD("step", wait_step, METH_O, "None once `result` is set, else the seconds until the next step is due."),
        METHOD("cancel", wait_cancel, METH_NOARGS, "Leave the line."),
        METHOD("values_of_rung", wait_values_of_rung, METH_VARARGS | METH_STATIC, "From a dict whose keys are waits."),
        {NULL}},
    .tp_members = (PyMemberDef[]){{"result", T_OBJECT, offsetof(Wait, result), READONLY, NULL}, {NULL}},
    .tp_getset = (PyGetSetDef[]){{"rung", (getter)wait_rung, NULL, "Whether a step is due early.", NULL}, {NULL}},
};
