# Teaches the quickstart's model its task with no reward, from the model of teacher.yaml.
extends: ../quickstart.yaml
teacher: ../../runs/teacher/final
rewards: []
algorithm: distill
rollout: {prompts_per_step: 12, samples_per_prompt: 1}
train: {learning_rate: 1e-3}
