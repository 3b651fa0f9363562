/* Sharing a hold with a job. The seat moves to a lent life, which lasts while the caller keeps its pin
 * or anybody keeps a token: a descriptor that the job inherits, and hands on to whatever it starts. */
#include "binding.h"

static void call_in(Claim *claim)
{
    STORE(claim->seat->life, claim->attachment->segment.life);
    STEP("loan.called_in");
    life_unpin(claim->loan.pin);
    claim->loan = (Loan){0};
}

int loan_token(Claim *claim)
{
    Segment *segment = &claim->attachment->segment;
    Loan *loan = &claim->loan;
    if (!loan->pin) {
        int result = life_pin(segment, LIFE_LENT, &loan->life, &loan->pin);
        if (result)
            return result;
        STEP("loan.pinned");
        STORE(claim->seat->life, loan->life);
        STEP("loan.moved");
    }
    return segment_token(segment, loan->life, &loan->token_life);
}

void loan_name_job(Claim *claim, uint32_t pid)
{
    POKE(claim->seat->pid, pid);
    POKE(claim->seat->thread, pid);
    POKE(claim->seat->flags, 0); /* the caller may end the job, so no cycle through it is certain */
}

int loan_end_job(Claim *claim, Handle *handle, bool job_died)
{
    Segment *segment = &claim->attachment->segment;
    Seat *seat = claim->seat;
    Loan *loan = &claim->loan;
    if (!loan->pin)
        return 0;
    STEP("loan.job_ended");
    bool is_last_use = claim->depth == 1 && !claim->inner;
    if (job_died && (is_last_use || !life_has_ended(segment, loan->token_life, 0)))
        loan->heir = PEEK(seat->pid);
    if (!loan->heir)
        call_in(claim);
    else if (is_last_use)
        return 0;
    /* The caller goes on under the hold, and must know. */
    int result = job_died ? UNTIL_GUARDED(handle, claim->attachment, NEVER, seat_mark_abandoned(segment, seat)) : 0;
    POKE(seat->pid, process.pid);
    seat_sign(seat, &claim->owner, claim->rules & RULE_OWNED || claim->scoped ? FLAG_OWNED : 0);
    return result;
}

bool loan_bequeath(Claim *claim)
{
    if (!claim->loan.heir) {
        call_in(claim);
        return false;
    }
    loan_name_job(claim, claim->loan.heir);
    life_unpin(claim->loan.pin);
    STEP("loan.bequeathed");
    line_wake(&claim->attachment->segment, state_line(claim->want));
    return true;
}
