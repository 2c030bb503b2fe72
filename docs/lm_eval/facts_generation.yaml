include: facts_choice.yaml
task: facts_generation
output_type: generate_until
doc_to_choice: null
doc_to_target: " {{choices[0]}}"
generation_kwargs:
  until: [".", ",", "\n"]
  max_gen_toks: 8
  do_sample: false
metric_list:
  - metric: exact_match
