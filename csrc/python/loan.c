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
    if (!loan_has_heir(claim) && !loan->pin) {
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
    if (dead_job) /* until its death is marked at least, so that a release cannot lose that */
        loan->heir = dead_job;
    if (--loan->jobs)
        loan_show_job(claim, shown_before);
    else if (dead_job && claim->depth == 1 && !claim->inner)
        return false;
    else if (loan->heir)
        show_caller(claim);
    else
        call_in(claim);
    return dead_job;
}

static bool has_run_out(const Claim *claim) { return claim->loan.heir && !claim->loan.jobs && !is_any_token_open(claim); }

int loan_mark_death(Claim *claim, uint32_t job)
{
    bool is_over = has_run_out(claim); /* before the mark, which must come after the last of the offspring */
    int result = seat_mark_abandoned(&claim->attachment->segment, claim->seat, job);
    if (is_over && !result)
        call_in(claim);
    return result;
}

bool loan_has_heir(Claim *claim)
{
    /* The offspring's end is a death of its own, since a repair may have been made while they were at work. */
    if (has_run_out(claim))
        loan_mark_death(claim, claim->loan.heir);
    return claim->loan.heir;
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
