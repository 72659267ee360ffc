/* Calls every function through the header, on the EGG model that argv[1] names, rightly and wrongly. */
#include <assert.h>
#include <string.h>

#include "brood.h"

#define REFUSED(call, words) assert((call) == BROOD_BAD_INPUT && strstr(brood_last_error(), words))

static brood_model* model;

static int stop_at_third(void* seen, uint32_t id, double logprob, const char* text, size_t len) {
    assert(len == 1 && (uint32_t)text[0] == id && logprob < 0);
    REFUSED(brood_clear(model, 0), "busy");
    return ++*(int*)seen == 3;
}

static void opening(const char* name) {
    REFUSED(brood_open("absent", NULL, &model), "absent");
    REFUSED(brood_open(NULL, NULL, &model), "name is NULL");
    REFUSED(brood_open("\xff", NULL, &model), "UTF-8");
    REFUSED(brood_open(name, NULL, NULL), "model is NULL");
    REFUSED(brood_open(name, "{\"slot\": 2}", &model), "unknown key \"slot\"");
    REFUSED(brood_open(name, "{\"slots\": 0}", &model), "0 slots");
    REFUSED(brood_clear(model, 0), "model is NULL");
    assert(brood_vocabulary_size(model) == 0);
    brood_close(model);
    assert(brood_open(name, "{\"slots\": 2}", &model) == BROOD_OK && brood_vocabulary_size(model) == 256);
}

static void spelling(void) {
    uint32_t ids[3] = {0};
    char text[4] = {0};
    size_t len;
    assert(brood_encode(model, "\"\\u00e9a\"", ids, 2, &len) == BROOD_OK && len == 3 && ids[1] == 0xa9 && ids[2] == 0);
    assert(brood_decode(model, ids, 2, text, 3, &len) == BROOD_OK && len == 2 && !strcmp(text, "\xc3\xa9"));
    REFUSED(brood_encode(model, "not JSON", ids, 2, &len), "JSON string");
    REFUSED(brood_encode(model, "[1]", NULL, 2, &len), "ids is NULL");
    REFUSED(brood_encode(model, "[{\"role\": \"user\", \"content\": \"a\"}]", ids, 2, &len), "no chat template");
}

static void generating(void) {
    const char *reason, *greedy = "{\"temperature\": 0}", *two = "{\"temperature\": 0, \"max_tokens\": 2}";
    int seen = 0;
    assert(brood_generate(model, "[73, 116]", greedy, stop_at_third, &seen, &reason) == BROOD_OK);
    assert(seen == 3 && !strcmp(reason, "cancelled"));
    assert(brood_generate(model, "\"It\"", two, stop_at_third, &seen, NULL) == BROOD_OK && seen == 5);
    REFUSED(brood_generate(model, "\"It\"", "{\"top_p\": 2}", stop_at_third, &seen, NULL), "top-p");
    REFUSED(brood_generate(model, "\"It\"", NULL, NULL, NULL, NULL), "on_token is NULL");
}

static void stepping(void) {
    const uint32_t ids[] = {73, 116, 256};
    float whole[256], parts[256];
    const brood_feed first[] = {{0, ids, 2, whole}, {1, ids, 1, NULL}}, second = {1, ids + 1, 1, parts};
    const brood_feed wrong[] = {{1, ids, 1, NULL}, {0, ids, 3, NULL}};
    assert(brood_step(model, first, 2) == BROOD_OK);
    REFUSED(brood_step(model, wrong, 2), "256");
    assert(brood_step(model, &second, 1) == BROOD_OK && !memcmp(whole, parts, sizeof whole));
    assert(brood_clear(model, 1) == BROOD_OK);
    assert(brood_step(model, &second, 1) == BROOD_OK && memcmp(whole, parts, sizeof whole));
    REFUSED(brood_clear(model, 2), "no slot 2");
}

int main(int argc, char** argv) {
    assert(argc == 2);
    opening(argv[1]);
    spelling();
    generating();
    stepping();
    brood_close(model);
    return 0;
}
