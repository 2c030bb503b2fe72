# Twenty model-written sentences, to compare two backends by. The first choice is the right one.
task: facts_choice
dataset_path: json
dataset_kwargs:
  data_files:
    test: docs/lm_eval/facts.jsonl
test_split: test
output_type: multiple_choice
doc_to_text: text
doc_to_choice: choices
doc_to_target: 0
metric_list:
  - metric: acc
