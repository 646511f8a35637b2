# Made-up values, not for simulations. Each pair and angle differs, and tol shortens two of the cutoffs.
# i j k  epsilon sigma a lambda gamma costheta0 A B p q tol
Si Si Si 2.2 2.10 1.80 21.0 1.2 -0.33 7.0 0.60 4.0 0.0 0.0
Ge Ge Ge 1.9 2.20 1.85 31.0 0.9 -0.30 7.2 0.65 4.5 0.5 0.05
Si Ge Ge 2.0 2.15 1.75 25.0 1.1 -0.25 6.9 0.62 5.0 0.2 0.001
Ge Si Si 2.0 2.15 1.75 28.0 1.3 -0.40 6.9 0.62 5.0 0.2 0.001
Si Si Ge 2.1 0 0 23.0 0 -0.28 0 0 0 0 0
Si Ge Si 2.1 0 0 23.0 0 -0.28 0 0 0 0 0
Ge Si Ge 1.8 0 0 27.0 0 -0.36 0 0 0 0 0
Ge Ge Si 1.8 0 0 27.0 0 -0.36 0 0 0 0 0
