-- A patient's score under each model, with its threshold and flags. Takes `--set patient=ID`.
SELECT
    s.cohort, patient_id, s.model, log_hazard, high_risk_above, risk_group, is_training, release,
    is_unusual, drift, batch_shift
FROM final.risk_scores s
LEFT JOIN final.risk_thresholds t
    -- Only these two models score cohorts other than their own.
    ON t.model = s.model AND (t.cohort = s.cohort OR s.model IN ('hpc', 'clinical'))
WHERE lower(patient_id) = lower($patient)
ORDER BY s.cohort, patient_id, s.model != 'hpc', s.model
