# In place of stage 3: the frozen value model guides the policy. The classifier only watches.
extends: hydra_ppo.yaml
rewards:
  - {model: distilbert/distilbert-base-uncased-finetuned-sst-2-english, label: POSITIVE, id: classifier}
algorithm:
  name: dvpo
critic:
  path: ../../runs/pipeline/value_model/final
  learning_rate: null
output_dir: ../../runs/pipeline/dvpo
