/* This process's seats. A few idle ones are kept, so that an entry need not look for one. */
#include "binding.h"

#define SETTLE_PATIENCE (20 * MILLISECOND)

static Claim *retired;

Claim *claim_new(Attachment *attachment)
{
    Seat *seat;
    int result = seat_claim(&attachment->segment, &seat);
    if (result)
        return (Claim *)raise_errno(attachment->name, result);
    Claim *claim = retired;
    if (claim) {
        retired = claim->next;
    } else if (!(claim = PyMem_RawCalloc(1, sizeof *claim))) {
        seat_give_back(&attachment->segment, seat);
        return (Claim *)PyErr_NoMemory();
    }
    *claim = (Claim){.attachment = attachment, .seat = seat, .serial = claim->serial + 1, .forks = process.forks};
    return claim;
}

void claim_forget(Claim *claim)
{
    claim->serial++;
    claim->next = retired;
    retired = claim;
}

void claim_retire(Claim *claim)
{
    seat_give_back(&claim->attachment->segment, claim->seat);
    claim_forget(claim);
}

void claim_drop(Claim *claim)
{
    if (claim->forks != process.forks)
        return;
    int result = 0;
    if (state_holds(PEEK(claim->seat->state), LINE_ERRAND)) {
        uint64_t until = clock_coarse() + SETTLE_PATIENCE;
        do
            result = store_settle(&claim->attachment->segment, claim->seat);
        while (result == -EBUSY && clock_coarse() < until);
    }
    if (!result) {
        claim_put_back(claim);
        return;
    }
    STORE(claim->seat->state, PEEK(claim->seat->state) | STATE_LOOSE);
    claim_forget(claim);
}
