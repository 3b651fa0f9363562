/* The one record store, under Queue, Journal, SharedBuffer and kept errors.
 *
 * A record is in the list, set aside, in a slot, or in the hand of a seat on an errand. Each call is
 * one guarded change, and may return EBUSY. Only small payloads are copied under the guard.
 */
#pragma once
#include "heap.h"
#include "park.h"

#define LARGEST_INLINE 2048
#define LARGEST_FREED_UNDER_GUARD (UINT64_C(64) << 20) /* that takes about 10 ms */
#define MAX_FAILURES 3
#define UNBOUNDED UINT64_MAX

/* Where a record's payload is. It stays there while an errand has the record in hand. */
typedef struct {
    uint64_t offset; /* of the Record in the file */
    uint64_t size;
    uint32_t encoding;
    char *bytes; /* NULL if it is too large to be packed */
    char *warm;  /* a large one's bytes, if they are better reached so than through the file */
} Payload;

typedef struct {
    uint64_t items, bytes; /* an empty queue admits an item of any size */
} Bounds;

/* store.c: adding and removing. EAGAIN means no room, or no item. */
int store_put(Segment *segment, const Payload *payload, Bounds bounds, uint64_t *index);
int store_stage(Segment *segment, Seat *seat, Payload *payload, Placement placement, Bounds bounds, uint64_t after);
int store_publish(Segment *segment, Seat *seat, uint64_t last, uint64_t count, uint64_t bytes, uint64_t *index);
/* With `buffer`, a small item is copied there and is gone (0). Otherwise the seat has it in hand (1). */
int store_get(Segment *segment, Seat *seat, Payload *payload, char *buffer);
int store_task_done(Segment *segment, Seat *seat);
int store_shut_down(Segment *segment, bool discard);
/* Frees some of the queued items, or of those set aside. 1 if there are more. */
int store_discard(Segment *segment, bool failed);
int store_discard_first_failed(Segment *segment);
int store_give_back(Segment *segment);
void store_reopen(Segment *segment);
int store_read_word(Segment *segment, const uint64_t *word, uint64_t *value);
bool store_has_item(Waiter *waiter);
bool store_has_room(Segment *segment, Bounds bounds, uint64_t size);

/* Ends the seat's errand in the way that its state says. */
int store_settle(Segment *segment, Seat *seat);
int store_settle_loose(Segment *segment, Seat *seat);
int store_settle_dead(Segment *segment, Seat *seat);
void store_carry_out_will(Segment *segment);
void errand_begin(Seat *seat, uint32_t errand);

/* Slots, and reading without removing. These return 1, or 0 if there is nothing to do or read. */
int store_install(Segment *segment, Seat *seat, int slot, bool replace);
int store_clear_slot(Segment *segment, int slot);
int store_pin_slot(Segment *segment, Seat *seat, int slot, Payload *payload, uint64_t *serial);
int store_pin_next_failed(Segment *segment, Seat *seat, Payload *payload);
/* For lists that only grow: up to `capacity` records that follow `after`, or the head if that is 0. */
int store_scan(Segment *segment, uint64_t after, Payload *payloads, int capacity);

/* payload.c: moving bytes, outside the guard. */
int payload_write(Segment *segment, const Payload *payload, uint64_t at, const void *bytes, uint64_t size);
int payload_read(Segment *segment, const Payload *payload, uint64_t at, void *bytes, uint64_t size);
int payload_check_room(Segment *segment);
void payload_drop(Segment *segment, const Payload *payload);
int payload_blank(Segment *segment, const Payload *payload);
