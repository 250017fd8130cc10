# The method that data.formula asks for, with its keys: cox for Surv(), mixed for a bar, or else glm
name: auto
