-- One row for each patient, with a column of tile shares for each HPC.
PIVOT (
    SELECT cohort, patient_id, printf('hpc_%03d', hpc) AS name, fraction
    FROM final.hpc_compositions
)
ON name USING first(fraction)
ORDER BY cohort, patient_id
