// Top-k with error feedback, against the bindings that wit-bindgen makes of hook.wit. It gives the
// same bits as the built-in `topk`. The codes below are those in that file's comments.

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "hook.h"

enum { F32 = 0, I32 = 3 };
enum { TENSOR = 0, CONSTANT = 1, ADD = 32, DIVIDE = 35 };
enum { SCOPE_PARAMETER = 0, ROLE_RESIDUAL = 0 };
enum { SCATTER_SET = 0, SCATTER_ADD = 1 };
enum { KIND_NUMBER = 2 };

typedef gradhook_hook_types_tensor_t tensor;
typedef gradhook_hook_types_term_t term;

#define LIST(type, ...) {(type[]){__VA_ARGS__}, sizeof((type[]){__VA_ARGS__}) / sizeof(type)}
#define SHAPE(...) &(hook_list_u64_t)LIST(uint64_t, __VA_ARGS__)
// Terms go in postfix order.
#define EXPRESSION(...) &(gradhook_hook_types_expression_t)LIST(term, __VA_ARGS__)

static term of(tensor source) { return (term){TENSOR, source}; }
static term apply(uint32_t op) { return (term){op, 0}; }

static term constant(double value) {
    term result = {CONSTANT, 0};
    memcpy(&result.operand, &value, sizeof value);
    return result;
}

static const double DEFAULT_RATIO = 0.01;
static double ratio;
static gradhook_hook_context_list_parameter_t parameters;

// The bindings free what an export returns, so all of it comes from malloc.
static hook_string_t owned(const char *text) {
    hook_string_t string;
    hook_string_dup(&string, text);
    return string;
}

void exports_gradhook_hook_policy_describe(exports_gradhook_hook_policy_description_t *ret) {
    exports_gradhook_hook_policy_option_spec_t *option = malloc(sizeof *option);
    *option = (exports_gradhook_hook_policy_option_spec_t){
        .name = owned("compress_ratio"),
        .kind = KIND_NUMBER,
        .default_ = {true, {GRADHOOK_HOOK_TYPES_VALUE_NUMBER, {.number = DEFAULT_RATIO}}},
        .help = owned("The share of each tensor's elements to send, rounded up."),
    };
    *ret = (exports_gradhook_hook_policy_description_t){
        .name = owned("topk-in-c"),
        .version = owned("1.0.0"),
        .summary = owned("The largest elements of each tensor, with error feedback"),
        .options = {option, 1},
    };
}

bool exports_gradhook_hook_policy_configure(exports_gradhook_hook_policy_list_setting_t *options,
                                            exports_gradhook_hook_policy_list_setting_t *claims,
                                            exports_gradhook_hook_policy_option_error_t *error) {
    // The host has checked names and kinds, and there is only one option.
    ratio = options->len > 0 ? options->ptr[0].value.val.number : DEFAULT_RATIO;
    exports_gradhook_hook_policy_list_setting_free(options);
    if (!(ratio > 0 && ratio <= 1)) {
        error->name = owned("compress_ratio");
        error->message = owned("must be above 0 and at most 1");
        return false;
    }
    *claims = (exports_gradhook_hook_policy_list_setting_t){malloc(sizeof *claims->ptr), 1};
    claims->ptr[0] = (gradhook_hook_types_setting_t){
        owned("conserves"), {GRADHOOK_HOOK_TYPES_VALUE_BOOLEAN, {.boolean = true}}};
    return true;
}

void exports_gradhook_hook_policy_begin_step(void) {
    if (parameters.len == 0) gradhook_hook_context_parameters(&parameters);
}

// Every rank's `count` elements, one rank after another.
static tensor from_all_ranks(tensor own, uint32_t dtype, uint64_t count) {
    uint64_t ranks = gradhook_hook_context_world_size();
    tensor all = gradhook_hook_tensors_scratch(dtype, SHAPE(ranks, count));
    gradhook_hook_collectives_all_gather(all, own);
    return gradhook_hook_tensors_reshape(all, SHAPE(ranks * count));
}

// Not inlined, so that an error can name it.
__attribute__((noinline)) static void send_largest(exports_gradhook_hook_policy_gradient_t gradient) {
    hook_list_u64_t *shape = &parameters.ptr[gradient.parameter].shape;
    uint64_t n = 1;
    for (size_t axis = 0; axis < shape->len; axis++) n *= shape->ptr[axis];
    uint64_t k = ceil(n * ratio);

    hook_string_t name;
    hook_string_set(&name, "residual");
    gradhook_hook_tensors_slot_t slot;
    gradhook_hook_tensors_state(SCOPE_PARAMETER, gradient.parameter, &name, ROLE_RESIDUAL, F32,
                                shape, &slot);
    gradhook_hook_ops_assign(slot.tensor,
                             EXPRESSION(of(slot.tensor), of(gradient.input), apply(ADD)));

    tensor unsent = gradhook_hook_tensors_reshape(slot.tensor, SHAPE(n));
    tensor values = gradhook_hook_tensors_scratch(F32, SHAPE(k));
    tensor indices = gradhook_hook_tensors_scratch(I32, SHAPE(k));
    gradhook_hook_ops_top_k(values, indices, EXPRESSION(of(unsent)));
    gradhook_hook_ops_scatter(unsent, indices, EXPRESSION(constant(0)), SCATTER_SET);

    values = from_all_ranks(values, F32, k);
    indices = from_all_ranks(indices, I32, k);
    tensor output = gradhook_hook_tensors_reshape(gradient.output, SHAPE(n));
    term ranks = constant(gradhook_hook_context_world_size());
    gradhook_hook_ops_scatter(output, indices, EXPRESSION(of(values), ranks, apply(DIVIDE)),
                              SCATTER_ADD);
}

void exports_gradhook_hook_policy_reduce(exports_gradhook_hook_policy_list_gradient_t *bucket) {
    for (size_t index = 0; index < bucket->len; index++) send_largest(bucket->ptr[index]);
    exports_gradhook_hook_policy_list_gradient_free(bucket);
}
