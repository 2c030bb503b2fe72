include: facts_choice.yaml
task: facts_likelihood
output_type: loglikelihood
doc_to_choice: null
doc_to_target: " {{choices[0]}}"
metric_list:
  - metric: perplexity
  - metric: acc
