// Lets llama.cpp's own speculator draft with an MTP head. It takes llama.cpp's usual flags.
//
// Each line of standard input holds a text's tokens. For each, a line of standard output holds the logits
// from which the last drafted token was chosen.

#include <iostream>
#include <iterator>
#include <sstream>

#include "arg.h"
#include "speculative.h"

int main(int count, char** arguments) {
  common_params params;
  if (!common_params_parse(count, arguments, params, LLAMA_EXAMPLE_SPECULATIVE)) return 1;
  llama_backend_init();
  const auto loaded = common_init_from_params(params);
  llama_context* target = loaded->context();
  if (!target) return 1;
  common_params own = common_base_params_to_speculative(params);
  const auto opened = common_speculative_init_from_params(own, loaded->model(), target);
  llama_context* head = opened->context();
  if (!head) return 1;
  params.speculative.draft.ctx_tgt = target;
  params.speculative.draft.ctx_dft = head;

  for (std::string line; std::getline(std::cin, line);) {
    std::istringstream words(line);
    llama_tokens text{std::istream_iterator<llama_token>(words), {}}, drafted;
    const llama_token anchor = text.back();
    text.pop_back();
    for (llama_context* each : {target, head}) llama_memory_clear(llama_get_memory(each), true);
    const common_speculative_ptr speculator(common_speculative_init(params.speculative, 1));
    common_batch batch(target);
    for (size_t at = 0; at < text.size(); at++) batch.add(text[at], at, 0, at + 1 == text.size());
    if (llama_process(target, LLAMA_PROCESS_TYPE_DECODE, batch.get())) return 1;
    if (!common_speculative_process(speculator.get(), batch)) return 1;
    // llama.cpp also caches the first token, paired with a state of zeros. No head was trained on that entry.
    if (llama_get_ctx_other(head) != target) llama_memory_seq_rm(llama_get_memory(head), 0, 0, 1);

    auto& request = common_speculative_get_draft_params(speculator.get(), 0);
    request.drafting = true;
    request.pos0 = text.size();
    request.id_last = anchor;
    request.prompt = &text;
    request.result = &drafted;
    common_speculative_draft(speculator.get());

    const float* logits = llama_get_logits_ith(head, -1);
    const int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(loaded->model()));
    for (int token = 0; token < vocabulary; token++) std::cout << ' ' << logits[token];
    std::cout << std::endl;
  }
}
