/* Generates text with brood's models. Link with -lbrood.
 *
 * Strings are UTF-8 and end in NUL unless they come with a length. No pointer is kept after its call returns, and none
 * may be NULL unless its comment says so. A model serves one call at a time, from any thread; a second call meanwhile
 * is refused. */
#ifndef BROOD_H
#define BROOD_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* What a function that returns int returns. */
#define BROOD_OK 0
#define BROOD_FAILED 1    /* The device, a download or the library itself failed. */
#define BROOD_BAD_INPUT 2 /* An argument or a file cannot be used, and nothing was changed. */

/* The message of this thread's last failure. It is valid until the thread's next one. */
const char* brood_last_error(void);

typedef struct brood_model brood_model;

/* Opens an EGG file, a run folder, a folder in the Hugging Face layout, or a hub id. `options` is NULL, or a JSON
 * object with any of device, threads, cache_dir, dtype, tokenizer, context, sinks, slots and kv_cache_bytes.
 * On failure *model is NULL.
 */
int brood_open(const char* name, const char* options, brood_model** model);

/* Frees a model that no call is using. NULL is ignored. */
void brood_close(brood_model* model);

/* Ids are below this, and a step gives this many logits. It is 0 for NULL. */
size_t brood_vocabulary_size(const brood_model* model);

/* A prompt is a JSON value: a string of text, an array of ids, or an array of {"role": ..., "content": ...}.
 *
 * brood_encode gives the ids that the model reads for a prompt, and brood_decode the text of ids, with no NUL added.
 * Each sets *len to the whole length and writes at most `capacity` elements; with a capacity of 0 the buffer may be
 * NULL. */
int brood_encode(brood_model* model, const char* prompt, uint32_t* ids, size_t capacity, size_t* len);
int brood_decode(brood_model* model, const uint32_t* ids, size_t count, char* text, size_t capacity, size_t* len);

/* Gets each new token, with the whole characters that are now certain: `len` bytes, with no NUL added. It returns 0 to
 * go on, and must not throw or jump out. */
typedef int (*brood_on_token)(void* user, uint32_t id, double logprob, const char* text, size_t len);

/* Continues a prompt in an empty slot. `sampling` is NULL, or a JSON object with any of max_tokens, temperature, top_k,
 * top_p, seed, stop, stop_ids and ignore_eos. `user` is only passed on. Unless `finish_reason` is NULL, it is set to a
 * static string: "length", "stop", or "cancelled" if on_token ended the generation. */
int brood_generate(brood_model* model, const char* prompt, const char* sampling, brood_on_token on_token, void* user,
                   const char** finish_reason);

typedef struct brood_feed {
    size_t slot;
    const uint32_t* ids; /* They follow those that the slot has read. */
    size_t count;        /* At least 1. */
    float* logits;       /* Room for the brood_vocabulary_size logits that follow the last id, or NULL to skip them. */
} brood_feed;

/* Feeds ids to `count` different slots, as one batch. */
int brood_step(brood_model* model, const brood_feed* feeds, size_t count);

/* Empties a slot for a new sequence. Slots start empty. */
int brood_clear(brood_model* model, size_t slot);

#ifdef __cplusplus
}
#endif

#endif
