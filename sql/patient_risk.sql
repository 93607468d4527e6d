-- Each patient's risk score, beside their clinical data and outcome.
SELECT
    cohort, patient_id, log_hazard, risk_group, is_unusual, drift, batch_shift, is_training,
    time_days, event, age, sex, stage, arm
FROM final.risk_scores
JOIN patients USING (cohort, patient_id)
LEFT JOIN (FROM outcomes SEMI JOIN chosen_model USING (endpoint)) USING (cohort, patient_id)
WHERE model = 'hpc'
ORDER BY cohort, patient_id
