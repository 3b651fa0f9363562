/* Sharing a hold with jobs. The seat moves to a lent life, which lasts while the caller keeps its pin
 * or anybody keeps a token: a descriptor that a job inherits, and hands on to whatever it starts. */
#include "binding.h"

static void show_caller(Claim *claim)
{
    POKE(claim->seat->pid, process.pid);
    seat_sign(claim->seat, &claim->owner, claim->rules & RULE_OWNED || claim->scoped ? FLAG_OWNED : 0);
}

static void call_in(Claim *claim)
{
    show_caller(claim);
    STORE(claim->seat->life, claim->attachment->segment.life);
    STEP("loan.called_in");
    life_unpin(claim->loan.pin);
    claim->loan = (Loan){0};
}

static bool is_any_token_open(const Claim *claim)
{
    return !life_has_ended(&claim->attachment->segment, claim->loan.token_life, 0);
}

int loan_begin_job(Claim *claim)
{
    Segment *segment = &claim->attachment->segment;
    Loan *loan = &claim->loan;
    if (!loan->pin) {
        int result = life_pin(segment, LIFE_LENT, &loan->life, &loan->pin);
        if (result)
            return result;
        loan->token_life = life_new(segment, LIFE_LENT);
        STEP("loan.pinned");
        STORE(claim->seat->life, loan->life);
        STEP("loan.moved");
    }
    loan->jobs++;
    return 0;
}

void loan_show_job(Claim *claim, uint32_t pid)
{
    POKE(claim->seat->pid, pid);
    POKE(claim->seat->thread, pid);
    POKE(claim->seat->flags, 0); /* the caller may end the job, so no cycle through it is certain */
}

bool loan_end_job(Claim *claim, uint32_t dead_job, uint32_t shown_before)
{
    Loan *loan = &claim->loan;
    STEP("loan.job_ended");
    bool is_last_use = claim->depth == 1 && !claim->inner;
    if (dead_job && (is_last_use || is_any_token_open(claim)))
        loan->heir = dead_job;
    if (--loan->jobs)
        loan_show_job(claim, shown_before);
    else if (dead_job && is_last_use)
        return false;
    else if (loan->heir)
        show_caller(claim);
    else
        call_in(claim);
    return dead_job;
}

bool loan_has_heir(Claim *claim)
{
    const Loan *loan = &claim->loan;
    /* Their end is a death of its own, since a repair may have been made while they were at work. */
    if (loan->heir && !loan->jobs && !is_any_token_open(claim) &&
        !seat_mark_abandoned(&claim->attachment->segment, claim->seat, loan->heir))
        call_in(claim);
    return loan->heir;
}

bool loan_bequeath(Claim *claim)
{
    if (!claim->loan.heir) {
        call_in(claim);
        return false;
    }
    loan_show_job(claim, claim->loan.heir);
    life_unpin(claim->loan.pin);
    STEP("loan.bequeathed");
    line_wake(&claim->attachment->segment, state_line(claim->want));
    return true;
}
